"""From any kind of picture to upright 8-bit grey or RGB."""

import numpy as np
from PIL import Image, ImageOps

# Ink that is nowhere darker than this grey level would be lost on white.
_LIGHT_INK = 192
_FEWEST_LEVELS = 32


def eight_bit(image: Image.Image, channels: int) -> Image.Image:
    """The picture as a viewer shows it, with one channel or three.

    16-bit values keep their high byte, so that all pictures share one scale. What is transparent
    shows a white ground, or a black one if all that is drawn on it is light.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = _high_byte(image)
    if image.has_transparency_data or image.mode == "P":
        image = _on_a_ground(image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def is_lost_in_eight_bits(image: Image.Image) -> bool:
    """Whether a 16-bit picture uses so little of its range that it would be nearly blank."""
    if image.mode.startswith("I"):
        values = np.asarray(image)
        # These are 8-bit values scaled to the full range, so the picture is faint by intent.
        if not (values % 257).any() or not (values % 256).any():
            return False
    levels = np.asarray(eight_bit(image, 3))
    return bool(levels.max() < _FEWEST_LEVELS or 0 < np.ptp(levels) < _FEWEST_LEVELS)


def _high_byte(image: Image.Image) -> Image.Image:
    # Pillow would clip 16-bit values instead of scaling them.
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _on_a_ground(image: Image.Image) -> Image.Image:
    opacity = np.asarray(image.getchannel("A"))
    # Some programs write an alpha channel that they never fill in.
    if opacity.min() == 255 or opacity.max() == 0:
        return image
    ink = np.asarray(image.convert("L"))[opacity > opacity.max() // 2]
    ground = "black" if ink.min() >= _LIGHT_INK else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)
