"""Settings that take a name on the command line, and a live object too in Python."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from bitexp.errors import printable
from bitexp.settings.names import split_names


def _model(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return str(value)
    # Asking torch would import it.
    if not hasattr(value, "named_modules"):
        raise ValueError("a model is a name, a folder or a torch.nn.Module")
    return value


def _models(value: Any) -> tuple[tuple[str, Any], ...]:
    """Pairs of a label, which may be empty, and a model."""
    if isinstance(value, Mapping):
        return tuple((str(label), _model(model)) for label, model in value.items())
    if isinstance(value, str):
        value = split_names(value.strip().removeprefix("[").removesuffix("]"))
    return tuple(("", _model(m)) for m in (value if isinstance(value, list | tuple) else [value]))


def _data(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | int) else value


Model = Annotated[Any, BeforeValidator(_model)]
Models = Annotated[Any, BeforeValidator(_models)]
Data = Annotated[Any, BeforeValidator(_data)]


def name_of(value: Any) -> str:
    """A name as it was typed, or an object's class: its contents do not belong in a run."""
    return printable(value) if isinstance(value, str) else f"<{type(value).__name__}>"
