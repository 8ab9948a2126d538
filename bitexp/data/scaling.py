"""Between pixels in [0, 1] and the values that a model takes, with one rule for their range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitexp.errors import InputError

# Half a grey level: less than this outside the range is rounding, as from half-precision floats.
_ROUNDING = 0.5 / 255


@dataclass(frozen=True)
class Scaling:
    """A model's inputs are ``(pixels - mean) / std``, with a value for each channel or for all."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def is_identity(self) -> bool:
        """Whether the model takes pixels as they are."""
        return not any(self.mean) and set(self.std) == {1}

    @property
    def channels(self) -> int:
        """How many channels it has values for."""
        return max(len(self.mean), len(self.std))

    def to_inputs(self, pixels: Tensor) -> Tensor:
        """What the model takes for floats in [0, 1] or for 8-bit grey levels."""
        values = unit_range(pixels)
        if self.is_identity:
            return values
        mean, std = self._by_channel(values)
        return (values - mean) / std

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """Floats in [0, 1] for what the model takes. Grey levels are pixels already."""
        if not inputs.is_floating_point():
            return inputs
        pixels = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        if not self.is_identity:
            mean, std = self._by_channel(pixels)
            pixels = torch.addcmul(mean, pixels, std)
        least, most = map(float, pixels.aminmax())
        if not (least >= -_ROUNDING and most <= 1 + _ROUNDING):
            raise InputError(self._out_of_range(inputs, least, most))
        return pixels if least >= 0 and most <= 1 else pixels.clamp(0, 1)

    def check_was_applied(self, least: float) -> None:
        """Taking the mean away leaves some value negative, unless no pixel at all is darker."""
        if 0 <= least < math.inf and min(self.mean) > 0:
            raise InputError(
                "mean and std say how the images were normalised, but none of their values is "
                "negative; normalise them, or pass them as 8-bit grey levels (uint8)"
            )

    def _out_of_range(self, inputs: Tensor, least: float, most: float) -> str:
        if not inputs.isfinite().all():
            return "the images hold NaN or infinity"
        if self.is_identity:
            return (
                f"pixels must lie in [0, 1], but the images run from {least:.4g} to {most:.4g}; "
                "give the mean and std with which they were normalised, or set pixel_range"
            )
        return (
            f"with their normalisation undone, the images run from {least:.4g} to {most:.4g} and "
            "not within [0, 1]; check mean and std, or pixel_range"
        )

    def _by_channel(self, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = [1] * values.ndim
        if self.channels > 1:
            axes = [a for a in (1, -1) if values.ndim > 2 and values.shape[a] == self.channels]
            if not axes:
                raise InputError(
                    f"mean and std are for {self.channels} channels, but the images have shape "
                    f"{tuple(values.shape[1:])}"
                )
            shape[axes[0]] = -1
        return values.new_tensor(self.mean).view(shape), values.new_tensor(self.std).view(shape)


def unit_range(pixels: Tensor) -> Tensor:
    """Grey levels as floats in [0, 1]. Floats are returned as they are."""
    if pixels.is_floating_point():
        return pixels
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def to_levels(pixels: Tensor) -> Tensor:
    """The nearest 8-bit grey levels."""
    if pixels.dtype == torch.uint8:
        return pixels
    return (unit_range(pixels) * 255).round_().to(torch.uint8)
