"""Reading the tensors of a weights file, without running any code in the file."""

import pickle
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bitexp.errors import InputError


class _Unread:
    """Takes the place of an object that a checkpoint holds beside its weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# A pickle names each type by where it lived in the versions of NumPy and Python that wrote it.
_NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")
_PATH_TYPES = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_UNREAD_TYPES = [
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "numpy.ndarray"),
    *(f"{module}._reconstruct" for module in _NUMPY_MODULES),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATH_TYPES),
]
_DTYPES = {type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + "efdg"}
# With their names, these entries differ from any that the user allowed, which leaving
# ``safe_globals`` would otherwise take away.
_HYPERPARAMETER_TYPES: list = [
    (np.dtype, "numpy.dtype"),
    *((kind, f"numpy.dtypes.{kind.__name__}") for kind in _DTYPES),
    *((np.float64().__reduce__()[0], f"{module}.scalar") for module in _NUMPY_MODULES),
    *((_Unread, name) for name in _UNREAD_TYPES),
]
_UNREADABLE = (
    *(SafetensorError, pickle.UnpicklingError, struct.error),
    *(RuntimeError, EOFError, LookupError, ValueError, OSError),
)
_NUMBERS_OF_THE_MODEL = ("mean", "std", "temperature", "logit_scale")
_TRAINING_STATE = re.compile(
    r"optim|schedul|grad_?scaler|^scaler|rng|random_state|history|hyper_?param|hparams"
    r"|^(args|cfg|config|callbacks|loops|meta)$",
    re.IGNORECASE,
)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a state dict or a checkpoint, less the trainer's state.

    Nested dictionaries give dotted names, so ``{"net": state}`` reads as a prefix ``net.``.
    """
    content: Any
    try:
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(_HYPERPARAMETER_TYPES):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise InputError(f"there is no permission to read {path}") from None
    except _UNREADABLE:
        raise InputError(
            f"{path} is damaged, or holds objects that would run code to load; "
            "save the weights alone, with torch.save(model.state_dict(), ...)"
        ) from None
    if isinstance(content, dict) and "pytorch-lightning_version" in content:
        content = content.get("state_dict")
    tensors = dict(_flattened(content, "")) if isinstance(content, dict) else {}
    if not tensors:
        raise InputError(f"{path} holds no state dict")
    return tensors


def _flattened(content: dict, prefix: str) -> Iterator[tuple[str, Tensor]]:
    wraps_state = any(_is_state_dict(value) for value in content.values())
    for key, value in content.items():
        if wraps_state and _is_training_state(str(key), value):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(item, Tensor) or _is_state_dict(item) for item in value.values()
    )


def _is_training_state(key: str, value: Any) -> bool:
    """Whether an entry beside a state dict is a score, a counter or an optimiser's state."""
    is_number = isinstance(value, Tensor) and value.ndim == 0 and key not in _NUMBERS_OF_THE_MODEL
    is_optimiser = isinstance(value, dict) and "param_groups" in value
    return is_number or is_optimiser or bool(_TRAINING_STATE.search(key))
