"""Using a caller's model and arrays without changing them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.errors import InputError, one_line
from bitexp.threads import spans

_CPU_BATCH_VALUES = 4 * 3 * 224 * 224
_GPU_BATCH_VALUES = 16 * _CPU_BATCH_VALUES


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode and true float32, with every module's own mode restored afterwards.

    The flags are set directly because exported models refuse ``.eval()``. TF32 is off because
    bits depend on signs.
    """
    modes = [(module, module.training) for module in model.modules()]
    backends: list[Any] = []
    if placement(model)[0].type == "cuda":
        backends = [torch.backends.cuda.matmul, torch.backends.cudnn]
    tf32 = [(backend, backend.allow_tf32) for backend in backends]
    try:
        for module, training in modes:
            if training:
                module.training = False
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for module, training in modes:
            if training:
                module.training = True
        for backend, allowed in tf32:
            backend.allow_tf32 = allowed


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and floating-point type that the model's inputs need."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def as_tensor(values: Any) -> Tensor:
    """A tensor over the same memory where that is possible."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def as_input(model: nn.Module, images: Tensor) -> Tensor:
    """Images where and as the model takes them. 8-bit pixels are scaled to [0, 1]."""
    device, dtype = placement(model)
    images = images.to(device)
    return (images / 255 if images.dtype == torch.uint8 else images).to(dtype)


def class_indices(labels: Any, images: int, classes: int) -> Tensor:
    """Labels as positions among a model's outputs."""
    array = as_array(labels)
    if array.shape != (images,):
        raise InputError(f"expected one label for each of {images} images, got {array.shape}")
    if array.dtype.kind not in "biuf" or np.any(array != array.astype(np.int64)):
        raise InputError("labels must be whole numbers: each is the position of a model output")
    if array.min() < 0 or array.max() >= classes:
        raise InputError(
            f"labels run from {array.min()} to {array.max()}, "
            f"but the model has outputs 0 to {classes - 1}"
        )
    return torch.from_numpy(array.astype(np.int64))


def batches(model: nn.Module, images: Tensor) -> list[slice]:
    """Batches that stay in a CPU's cache, or that keep a GPU busy."""
    values = _CPU_BATCH_VALUES if placement(model)[0].type == "cpu" else _GPU_BATCH_VALUES
    return spans(len(images), max(2, values // math.prod(images.shape[1:])))


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """The model's outputs, with a plain error if it cannot take the images or is no classifier."""
    if not len(images):
        raise InputError("there are no images")
    with evaluating(model), torch.no_grad():
        try:
            outputs = [model(as_input(model, images[span])) for span in batches(model, images)]
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            raise InputError(
                f"the model cannot take images of shape {tuple(images.shape[1:])}: "
                f"{one_line(error)}"
            ) from error
    if not isinstance(outputs[0], Tensor) or outputs[0].ndim != 2 or outputs[0].shape[1] < 2:
        raise InputError("the model must return one tensor of logits, of shape (images, classes)")
    return torch.cat(outputs)


def choose_device(wanted: str) -> str:
    gpus = torch.cuda.device_count()
    if wanted == "auto":
        return "cuda" if gpus else "cpu"
    match = re.fullmatch(r"cuda(?::(\d+))?", wanted)
    if wanted != "cpu" and not (match and int(match[1] or 0) < gpus):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(gpus))])
        raise InputError(f"there is no device {wanted!r} here; choices: {choices}")
    return wanted
