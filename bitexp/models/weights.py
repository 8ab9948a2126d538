"""Loading a file of weights into an architecture, without running any code in the file."""

import argparse
import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bitexp.errors import InputError, listing


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a state dict or a Lightning checkpoint."""
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # Checkpoints often hold their hyperparameters in these two harmless types.
        with torch.serialization.safe_globals([argparse.Namespace, type(path)]):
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
        raise InputError(f"{path} does not fit this --model; it differs at {listing(faults)}")
    model.load_state_dict(weights, strict=False)


def _fit_head(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Resizes the last linear layer to the file's, which may sit in a Sequential behind dropout."""
    for name, head in [item for item in model.named_modules() if isinstance(item[1], nn.Linear)][
        -1:
    ]:
        stored = [k for k in weights if k.startswith(f"{name}.") and k.endswith(".weight")]
        if len(stored) == 1 and weights[stored[0]].ndim == 2:
            for part in ("weight", "bias"):
                if (key := stored[0].removesuffix("weight") + part) in weights:
                    weights[f"{name}.{part}"] = weights.pop(key)
            classes, biased = len(weights[f"{name}.weight"]), f"{name}.bias" in weights
            model.set_submodule(name, nn.Linear(head.weight.shape[1], classes, bias=biased))  # type: ignore[index]
