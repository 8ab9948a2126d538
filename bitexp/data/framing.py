"""Resizing and cropping a picture to the size that a model takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from bitexp.data.colours import eight_bit
from bitexp.errors import InputError, unknown

Mode = Literal["center", "squash", "border"]
Rounding = Literal["even", "down", "torchvision"]

_MODES = ("center", "squash", "border")
# A centred window can start half-way through a pixel, and libraries settle that differently.
# The offset is negative where the picture is padded.
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "even": round,
    "down": math.floor,
    "torchvision": lambda offset: round(offset) if offset > 0 else math.ceil(offset),
}


@dataclass(frozen=True, kw_only=True)
class Framing:
    """A resize, then a centre crop. An image of the final size is used as it is.

    ``resize`` is a box of (height, width). In ``center`` mode the picture keeps its shape and
    covers the box, so a square box gives the short side. In ``border`` mode it keeps its shape and
    fits inside, and in ``squash`` mode it is stretched to the box. Whatever part of the crop the
    picture does not reach has the colour ``fill``.
    """

    height: int
    width: int
    resize: tuple[int, int]
    channels: int = 3
    mode: Mode = "center"
    interpolation: str = "bilinear"
    rounding: Rounding = "even"
    fill: tuple[int, ...] = (0, 0, 0)
    through_damagenet: bool = False
    # The published ratio of size to resize, before rounding. Only ``adjusted`` reads it.
    crop_ratio: float | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InputError(f"images are read with 1 channel or 3, not {self.channels}")
        if min(self.height, self.width, *self.resize) < 1:
            raise InputError("an image's size must be at least 1 pixel")
        if self.mode not in _MODES:
            raise unknown("crop mode", self.mode, _MODES)
        filters = [resampling.name.lower() for resampling in Image.Resampling]
        if self.interpolation not in filters:
            raise unknown("interpolation", self.interpolation, filters)

    @classmethod
    def plain(cls, height: int, width: int, channels: int) -> "Framing":
        """A bilinear resize that just covers the size, then a centre crop."""
        return cls(height=height, width=width, resize=(height, width), channels=channels)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> "Framing":
        """The inverse of ``parts``. Other keys are ignored."""
        return cls(
            height=parts["height"],
            width=parts["width"],
            resize=(parts["resize_height"], parts["resize_width"]),
            channels=parts["channels"],
            mode=parts["crop_mode"],
            interpolation=parts["interpolation"],
            rounding=parts["crop_rounding"],
            fill=tuple(parts["fill"]),
            through_damagenet=parts["through_damagenet"],
        )

    def parts(self) -> dict[str, Any]:
        """All that decides the pixels, as JSON values."""
        return {
            "height": self.height,
            "width": self.width,
            "resize_height": self.resize[0],
            "resize_width": self.resize[1],
            "channels": self.channels,
            "crop_mode": self.mode,
            "interpolation": self.interpolation,
            "crop_rounding": self.rounding,
            "fill": list(self.fill),
            "through_damagenet": self.through_damagenet,
        }

    def adjusted(
        self,
        size: tuple[int, int] | None = None,
        resize: int | None = None,
        channels: int | None = None,
    ) -> "Framing":
        """This framing with whatever the user gave instead.

        A new ``size`` of (height, width) alone keeps the share of the picture that is cropped.
        ``resize`` is the short side before the centre crop, whatever the mode was.
        """
        framing = self if channels is None else replace(self, channels=channels)
        if size is not None and tuple(size) != (self.height, self.width):
            ratio = self.crop_ratio or max(self.height, self.width) / max(self.resize)
            # The quotient of floats can fall just short of a whole number.
            box_height, box_width = (int(side / ratio + 1e-6) for side in size)
            framing = replace(
                framing, height=size[0], width=size[1], resize=(box_height, box_width)
            )
        if resize is None:
            return framing
        if resize < max(framing.height, framing.width):
            raise InputError(
                f"resize is {resize}, but the short side must be large enough for the crop of "
                f"{_sides(framing.height, framing.width)}"
            )
        return replace(framing, resize=(resize, resize), mode="center", crop_ratio=None)

    def as_damagenet(self) -> "Framing":
        """Frames an original as DAmageNet did, then resamples it just as its twin is resampled.

        Any other filter or offset, or a step that only one of the two takes, looks like an attack.
        """
        return replace(
            self, resize=(self.height, self.width), through_damagenet=True, crop_ratio=None
        )

    def describe(self) -> str:
        """The steps in words, such as ``short side to 256, centre crop 224``."""
        size, box = _sides(self.height, self.width), _sides(*self.resize)
        if self.through_damagenet:
            first = f"as DAmageNet ({_DAMAGENET.describe()})"
            is_final = (self.height, self.width) == _DAMAGENET.resize
            return first if is_final else f"{first}, then resized to {size}"
        if self.mode == "border":
            return f"fitted inside {box}, padded or cropped to {size}"
        if self.mode == "squash":
            return f"stretched to {box}" + ("" if box == size else f", centre crop {size}")
        step = "short side to" if self.resize[0] == self.resize[1] else "resized to cover"
        return f"{step} {box}, centre crop {size}"

    def apply(self, image: Image.Image) -> np.ndarray:
        """The picture's pixels as uint8 ``[height, width, channel]``."""
        return np.atleast_3d(np.asarray(self._framed(eight_bit(image, self.channels))))

    def _framed(self, image: Image.Image) -> Image.Image:
        size = (self.width, self.height)
        if self.through_damagenet and image.size != size:
            image = _DAMAGENET._framed(image)
        if image.size == size:
            return image
        image = image.resize(
            self._resized(*image.size), Image.Resampling[self.interpolation.upper()]
        )
        whole = _ROUNDINGS[self.rounding]
        left = whole((image.width - self.width) / 2)
        top = whole((image.height - self.height) / 2)
        canvas = Image.new(image.mode, size, self.fill[: len(image.getbands())])
        canvas.paste(image, (-left, -top))
        return canvas

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """The width and height to which a picture is resampled."""
        box_height, box_width = self.resize
        if self.mode == "squash":
            return box_width, box_height
        if self.mode == "center" and box_height == box_width:
            # torchvision and transformers cut the long side down; timm's other cases round it.
            short = min(width, height)
            return int(box_width * width / short), int(box_height * height / short)
        choose = max if self.mode == "border" else min
        shrinkage = choose(height / box_height, width / box_width)
        return max(1, round(width / shrinkage)), max(1, round(height / shrinkage))


def _sides(height: int, width: int) -> str:
    return str(height) if height == width else f"{height} x {width}"


_DAMAGENET = Framing(
    height=224, width=224, resize=(224, 224), interpolation="nearest", rounding="down"
)
