"""Resizing and cropping a picture to the size that a model takes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from bitexp.data.colours import eight_bit


@dataclass(frozen=True)
class Framing:
    """Short side to ``resize``, then a centre crop. An image of the final size is used as it is."""

    size: int
    resize: int
    interpolation: str = "bilinear"
    channels: int = 3
    crop_rounds_down: bool = False

    def as_damagenet(self) -> "Framing":
        """How DAmageNet framed its originals. Any other filter or offset looks like an attack."""
        return Framing(self.size, self.size, "nearest", self.channels, crop_rounds_down=True)

    def apply(self, image: Image.Image) -> np.ndarray:
        image = eight_bit(image, self.channels)
        if image.size != (self.size, self.size):
            width, height = (int(self.resize * side / min(image.size)) for side in image.size)
            whole = int if self.crop_rounds_down else round
            left, top = whole((width - self.size) / 2), whole((height - self.size) / 2)
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
            image = image.crop((left, top, left + self.size, top + self.size))
        return np.atleast_3d(np.asarray(image))
