"""Loading a file of weights into an architecture, without running any code in the file."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bitexp.errors import InputError, listing

# Harmless types in which checkpoints often hold hyperparameters and learning rates.
_HYPERPARAMETER_TYPES: list = [
    *(argparse.Namespace, type(Path()), np.dtype, np.float64().__reduce__()[0]),
    *(type(np.dtype(name)) for name in ("float64", "float32", "int64")),
]


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a state dict or a Lightning checkpoint."""
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_HYPERPARAMETER_TYPES):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise InputError(
            f"{path} is damaged, or holds objects that would run code to load; "
            "save the weights alone, with torch.save(model.state_dict(), ...)"
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no state dict")
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}


def load_weights(model: nn.Module, path: Path) -> None:
    """Loads every weight. The names may have a prefix, and the head any number of classes."""
    weights, first = read_weights(path), next(iter(model.state_dict()))
    prefixes = [name.removesuffix(first) for name in weights if f".{name}".endswith(f".{first}")]
    prefix = min(prefixes, key=len, default="")
    if len(twins := [p for p in prefixes if p.count(".") == prefix.count(".")]) > 1:
        raise InputError(f"{path} holds several networks ({listing(twins)}); save one alone")
    weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    _fit_head(model, weights)
    expected = model.state_dict()
    faults = [
        name
        for name in expected | weights
        if not name.endswith("num_batches_tracked")
        and (
            name not in expected
            or name not in weights
            or expected[name].shape != weights[name].shape
        )
    ]
    if faults:
        raise InputError(
            f"{path} does not fit this --model; it differs at {listing(faults)}. For a changed "
            "architecture, give an MLflow model"
        )
    model.load_state_dict(weights, strict=False)


def _fit_head(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Gives the last layer the file's classes. In the file it may sit in a Sequential."""
    name = next(k for k, p in reversed(list(model.named_parameters())) if p.ndim > 1).removesuffix(
        "weight"
    )
    stored = [key for key in weights if key.startswith(name) and key.endswith("weight")]
    for part, parameter in (
        model.get_submodule(name.rstrip(".")).named_parameters() if len(stored) == 1 else ()
    ):
        found = weights.pop(stored[0].removesuffix("weight") + part, None)
        if found is not None and found.shape[1:] == parameter.shape[1:]:
            weights[name + part], parameter.data = found, parameter.new_empty(found.shape)
