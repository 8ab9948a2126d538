"""Checking a user's model and data before any long work, and bringing them to one form."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.borrow import as_array, as_tensor, class_indices, logits_of
from bitexp.errors import InputError, ShapeError, listing
from bitexp.models.normalised import Normalised
from bitexp.settings.analysis import AnalysisOptions

_PROBE_IMAGES = 8


@dataclass(frozen=True)
class Inputs:
    """``model`` takes ``images``; ``on_pixels`` is the same model on ``pixels``, in [0, 1].

    ``labels`` are output positions, and ``names`` says what the user calls each position.
    """

    model: nn.Module
    images: Tensor
    on_pixels: nn.Module
    pixels: Tensor
    labels: np.ndarray
    names: list[str]


def prepare(model: nn.Module, images: Any, labels: Any, options: AnalysisOptions) -> Inputs:
    if not isinstance(model, nn.Module):
        raise InputError(f"bitexp analyses PyTorch modules, not {type(model).__name__}")
    values = _shaped(model, _numeric(images, *options.pixel_range), options.input_shape)
    low, high = options.pixel_range
    least, most = (float(extreme) for extreme in values.aminmax())
    slack = 1e-6 * (high - low)
    if not (low < high and low - slack <= least and most <= high + slack):
        raise InputError(
            f"the inputs run from {least:.4g} to {most:.4g}, outside the pixel range {low:g} to "
            f"{high:g}; scale them, or set pixel_range to what the model takes"
        )
    classes = _checked_outputs(model, values[:_PROBE_IMAGES])
    names = [str(name) for name in options.class_names or range(classes)]
    if len(set(names)) != classes or len(names) != classes:
        raise InputError(f"class_names must name each of the model's {classes} outputs once")
    positions = class_indices(_positions(as_array(labels), names, options), len(values), classes)
    if (low, high) == (0, 1):
        pixels = values if least >= 0 and most <= 1 else values.clamp(0, 1)
        return Inputs(model, values, model, pixels, positions.numpy(), names)
    on_pixels = Normalised(model, torch.tensor(-low / (high - low)), torch.tensor(1 / (high - low)))
    pixels = ((values - low) / (high - low)).clamp_(0, 1)
    return Inputs(model, values, on_pixels, pixels, positions.numpy(), names)


def _numeric(images: Any, low: float, high: float) -> Tensor:
    try:
        array = as_array(images)
        values = as_tensor(array.astype(np.float32, copy=False))
        # As everywhere else, 8-bit values are grey levels; they span the pixel range.
        return values / 255 * (high - low) + low if array.dtype == np.uint8 else values
    except (TypeError, ValueError):
        raise InputError("the inputs must be one array of numbers, with a row an image") from None


def _shaped(model: nn.Module, values: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if values.ndim < 2 or len(values) < 2:
        raise InputError(f"expected two or more images, got shape {tuple(values.shape)}")
    if shape:
        if math.prod(shape) != values[0].numel():
            raise InputError(f"input_shape {shape} does not fit rows of {values[0].numel()} values")
        # Reshaping an image whose axes are in another order would scramble it.
        if [n for n in values.shape[1:] if n > 1] in (
            [math.prod(shape)],
            [n for n in shape if n > 1],
        ):
            values = values.reshape(-1, *shape)
    try:
        logits_of(model, values[:2])
    except ShapeError as error:
        if values.ndim == 4 and values.shape[3] <= 4:
            with suppress(ShapeError):
                channels_first = values.permute(0, 3, 1, 2).contiguous()
                logits_of(model, channels_first[:2])
                return channels_first
        hint = "; for flattened images, set input_shape" if values.ndim == 2 else ""
        if "Guard failed" in str(error):
            hint += "; a pt2 model needs a contiguous input_example of two or more rows"
        raise InputError(f"{error}{hint}") from None
    return values


def _checked_outputs(model: nn.Module, probe: Tensor) -> int:
    logits = logits_of(model, probe).float()
    if not logits.isfinite().all():
        raise InputError("the model's outputs hold NaN or infinity")
    if (logits_of(model, probe[:2]) - logits[:2]).abs().max() > 0.02 * logits.abs().max():
        raise InputError(
            "an image's outputs depend on the rest of its batch, as under batch norm without "
            "running statistics"
        )
    if logits.min() >= 0 and (logits.sum(dim=1) - 1).abs().max() < 1e-3:
        raise InputError(
            "the model returns probabilities; remove its softmax, so that it returns logits"
        )
    return logits.shape[1]


def _positions(labels: np.ndarray, names: list[str], options: AnalysisOptions) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    labels = np.array(labels.tolist())
    is_text = labels.dtype.kind in "OUS"
    if labels.ndim != 1 or not (is_text or options.class_names):
        return labels
    if not options.class_names:
        raise InputError(
            "the labels are text; set class_names to the classes in the order of the outputs"
        )
    position = {name: index for index, name in enumerate(names)}
    strangers = sorted(set(labels.astype(str).tolist()) - set(position))
    if not strangers:
        return np.array([position[label] for label in labels.astype(str)])
    if is_text or any(name.lstrip("-").isdigit() for name in names):
        raise InputError(f"these labels are not in class_names: {listing(strangers)}")
    return labels
