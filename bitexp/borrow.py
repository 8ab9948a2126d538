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

from bitexp.errors import InputError, ShapeError, one_line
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
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def as_input(model: nn.Module, images: Tensor) -> Tensor:
    """Images where and as the model takes them. 8-bit pixels are scaled to [0, 1]."""
    if not images.is_floating_point() and images.dtype not in (torch.uint8, torch.bool):
        raise InputError(f"images must be floats or 8-bit grey levels (uint8), not {images.dtype}")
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
    # Flat rows grow into no feature maps, so more of them fit.
    values *= 4 if images.ndim == 2 else 1
    return spans(len(images), max(2, values // math.prod(images.shape[1:])))


def probe(model: nn.Module, images: Tensor) -> Any:
    """The model's outputs for a few images, or a plain error if it cannot be analysed."""
    if not len(images):
        raise InputError("there are no images")
    inputs, random_state = as_input(model, images), torch.get_rng_state()
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with evaluating(model), torch.no_grad():
        try:
            outputs = model(inputs.clone())
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            shape = tuple(images.shape[1:])
            raise ShapeError(
                f"the model cannot take images of shape {shape}: {one_line(error)}"
            ) from error
        unsettled = [
            (now, old)
            for now, old in buffers
            if not torch.equal(now, old) and not old.isnan().any()
        ]
        for buffer, old in unsettled:
            buffer.data = old
        drew = isinstance(outputs, Tensor) and not torch.equal(random_state, torch.get_rng_state())
        if unsettled or (drew and not torch.equal(outputs, model(inputs))):
            raise InputError(
                "even in evaluation mode, the model "
                f"{'updates its buffers' if unsettled else 'gives random outputs'}; "
                "call .eval() before exporting it, and turn off any dropout or observer that "
                "ignores the mode"
            )
    return outputs


def as_logits(outputs: Any) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
        raise InputError("the model must return one tensor of logits, of shape (images, classes)")
    return outputs


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    return as_logits(probe(model, images))


def choose_device(wanted: str) -> str:
    gpus = torch.cuda.device_count()
    if wanted == "auto":
        return "cuda" if gpus else "cpu"
    match = re.fullmatch(r"cuda(?::(\d+))?", wanted)
    if wanted != "cpu" and not (match and int(match[1] or 0) < gpus):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(gpus))])
        raise InputError(f"there is no device {wanted!r} here; choices: {choices}")
    return wanted
