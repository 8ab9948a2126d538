"""From any kind of picture to upright 8-bit grey or RGB."""

import numpy as np
from PIL import Image, ImageOps


def eight_bit(image: Image.Image, channels: int) -> Image.Image:
    """The picture as a viewer shows it, with one channel or three."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("L" if channels == 1 else "RGB")
