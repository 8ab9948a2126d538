"""A Hugging Face image processor as a framing, a mean and a deviation."""

from typing import Any

import numpy as np
from PIL import Image

from bitexp.data.framing import Framing, Mode
from bitexp.errors import InputError

# From this size on, ConvNext's processor stretches a picture instead of cropping it.
_CONVNEXT_STRETCHES_FROM = 384
_PROBE_SHAPES = ((61, 94), (83, 50))


def follow(processor: Any, channels: int) -> tuple[Framing, tuple[float, ...], tuple[float, ...]]:
    """The framing, mean and std that give the processor's own pixel values.

    Each processor reads its settings in its own way, so the result is checked against it.
    """
    framing = _framing(processor, channels)
    mean, std = _normalisation(processor, channels)
    if framing is None or not _agrees(processor, framing, mean, std):
        kind = type(processor).__name__.removesuffix("Pil")
        raise InputError(
            f"the model's {kind} does more than a resize, a centre crop and a normalisation "
            "that bitexp can follow; give an MLflow model that does the rest itself"
        )
    return framing, mean, std


def _framing(processor: Any, channels: int) -> Framing | None:
    size: Any = getattr(processor, "size", None) or {}
    short_side = size.get("shortest_edge")
    mode: Mode = "center" if short_side else "squash"
    box = (short_side, short_side) if short_side else (size.get("height"), size.get("width"))
    crop, crop_ratio = box, getattr(processor, "crop_pct", None)
    if getattr(processor, "do_center_crop", False):
        crop = (processor.crop_size["height"], processor.crop_size["width"])
    elif short_side and crop_ratio and short_side >= _CONVNEXT_STRETCHES_FROM:
        mode, crop_ratio = "squash", None
    if None in box:
        return None
    if crop_ratio:
        box = (int(box[0] / crop_ratio), int(box[1] / crop_ratio))
    resample = getattr(processor, "resample", None)
    return Framing(
        height=crop[0],
        width=crop[1],
        resize=box,
        channels=channels,
        mode=mode,
        interpolation="bilinear" if resample is None else Image.Resampling(resample).name.lower(),
        rounding="down",
        crop_ratio=crop_ratio,
    )


def _normalisation(processor: Any, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std for pixels in [0, 1], whatever range the processor works in."""
    white = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalises = getattr(processor, "do_normalize", False)
    given = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    mean, std = (tuple((np.resize(values, channels) / white).tolist()) for values in given)
    return mean, std


def _agrees(
    processor: Any, framing: Framing, mean: tuple[float, ...], std: tuple[float, ...]
) -> bool:
    generator = np.random.default_rng(0)
    for shape in _PROBE_SHAPES:
        noise = generator.integers(0, 256, (*shape, framing.channels), dtype=np.uint8)
        image = Image.fromarray(noise.squeeze())
        expected = np.moveaxis(np.asarray(processor(image)["pixel_values"][0]), 0, -1)
        pixels = framing.apply(image)
        if pixels.shape != expected.shape:
            return False
        if np.abs((expected * std + mean) * 255 - pixels).max() > 0.5:
            return False
    return True
