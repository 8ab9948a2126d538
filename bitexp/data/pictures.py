"""From image files as people have them to the 8-bit pixels that a model takes."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bitexp.data.framing import Framing
from bitexp.errors import InputError
from bitexp.store import Store, digest_bytes, make_key
from bitexp.threads import parallel_map

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Formats that cannot be read are listed too, so that they are reported and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".heic", ".heif", ".avif", ".jxl", ".jp2"),
}
_MOST_PIXELS, _MOST_BYTES, _LONGEST_ASPECT = 120_000_000, 2**30, 100


@dataclass(frozen=True)
class Picture:
    """A file that has been read once and found sound."""

    path: str
    digest: str

    def pixels(self, framing: Framing) -> np.ndarray:
        content = Path(self.path).read_bytes()
        if digest_bytes(content) != self.digest:
            raise InputError(f"{self.path} changed while it was in use")
        return framing.apply(Image.open(io.BytesIO(content), formats=_FORMATS))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def load_batch(pictures: Sequence[Picture], framing: Framing) -> torch.Tensor:
    """``[image, channel, row, column]`` grey levels, in channels-last memory."""
    pixels = parallel_map(lambda picture: picture.pixels(framing), pictures)
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


def check_pictures(paths: Sequence[Path], store: Store) -> list[Picture]:
    """Reads every file, and names all that cannot be used."""

    def check(path: Path) -> Picture | str:
        try:
            if not path.is_file() or path.stat().st_size > _MOST_BYTES:
                return f"{path} ({'over 1 GiB' if path.is_file() else 'no such file'})"
            content = path.read_bytes()
            picture = Picture(str(path), digest_bytes(content))
            key = make_key("image", picture.digest)
            if key in store:
                return picture
            _decode(content)
        except Image.UnidentifiedImageError:
            return f"{path} (not a {', '.join(_FORMATS)} image)"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return f"{path} ({error})"
        store.put(key, {})
        return picture

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        results = parallel_map(check, paths)
    if faults := [result for result in results if isinstance(result, str)]:
        raise InputError(f"cannot read {len(faults)} of the images: {'; '.join(faults)}")
    return [result for result in results if isinstance(result, Picture)]


def _decode(content: bytes) -> None:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    width, height = image.size
    if width * height > _MOST_PIXELS or max(image.size) > _LONGEST_ASPECT * min(image.size):
        raise ValueError(
            f"{width} x {height} is past the limits of {_MOST_PIXELS:,} pixels "
            f"and sides of {_LONGEST_ASPECT} to 1"
        )
    if image.mode in ("F", "LAB") or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError(f"its pixel type {image.mode} has no fixed conversion to RGB")
    # A JPEG decoded at an eighth of its size is still read to its end.
    image.draft(None, (1, 1))
    image.load()
