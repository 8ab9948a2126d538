"""A network with what its source says about it, and a digest of its forward pass."""

import inspect
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import fx, nn

from bitexp.data.framing import Framing
from bitexp.store import digest

# Attributes that say what mode a module is in and where it came from, not what it computes.
_INCIDENTAL = ("training", "name_or_path")


@dataclass(frozen=True)
class Published:
    """A network as its source gives it. What the source does not say is ``None``.

    ``mean`` and ``std`` apply to pixels in [0, 1], and ``class_names`` name the outputs.
    ``code`` is a digest of whatever decides the forward pass besides the weights.
    """

    network: nn.Module
    framing: Framing | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    class_names: list[str] | None
    code: str


def digest_code(network: nn.Module) -> str:
    """A digest of every layer's plain attributes, and of the methods of their classes.

    It is the same in every process. It does not follow calls to functions outside the classes.
    """
    layers = []
    methods = {}
    for name, layer in network.named_modules():
        attributes = {
            key: _as_json(value)
            for key, value in vars(layer).items()
            if not key.startswith("_") and key not in _INCIDENTAL
        }
        if isinstance(layer, fx.GraphModule):
            attributes["code"] = layer.code
        layers.append([name, type(layer).__name__, attributes])
        for kind in type(layer).__mro__:
            if kind not in methods and not kind.__module__.startswith("torch."):
                methods[kind] = {
                    key: _as_json(value)
                    for key, value in vars(kind).items()
                    if inspect.isfunction(value)
                }
    return digest(layers, list(methods.values()))


def _as_json(value: Any) -> Any:
    """Plain values and functions in a form free of addresses and paths; anything else as None."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _as_json(value.co_consts)]
    if inspect.isfunction(value):
        return _as_json(getattr(inspect.unwrap(value), "__code__", None))
    return value.__name__ if inspect.isbuiltin(value) else None
