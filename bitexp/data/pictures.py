"""From image files as people have them to the 8-bit pixels that a model takes."""

import io
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
import torch
from PIL import Image

from bitexp.columns import open_column
from bitexp.data.colours import is_lost_in_eight_bits
from bitexp.data.framing import Framing
from bitexp.errors import InputError, listing
from bitexp.progress import progress_bar
from bitexp.store import Store, digest, digest_bytes, make_key
from bitexp.threads import parallel_map, spans

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Formats that cannot be read are listed too, so that they are reported and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".heic", ".heif", ".avif", ".jxl", ".jp2"),
}
_MOST_PIXELS, _MOST_BYTES, LONGEST_ASPECT = 120_000_000, 2**30, 100
_FILES_AT_ONCE = 250
# The coarsest file systems keep times to two seconds.
_SETTLED_NANOSECONDS = 3 * 10**9


@dataclass(frozen=True)
class Picture:
    """A file that has been read once and found sound."""

    path: str
    digest: str

    def pixels(self, framing: Framing) -> np.ndarray:
        """``[row, column, channel]`` grey levels, resized and cropped."""
        content = Path(self.path).read_bytes()
        if digest_bytes(content) != self.digest:
            raise InputError(f"{self.path} changed while it was in use")
        return framing.apply(Image.open(io.BytesIO(content), formats=_FORMATS))


@dataclass(frozen=True)
class _Fault:
    path: Path
    reason: str


def is_image(path: PurePath) -> bool:
    """Whether the name has an image's extension."""
    return path.suffix.lower() in _SUFFIXES


def load_batch(pictures: Sequence[Picture], framing: Framing) -> torch.Tensor:
    """``[image, channel, row, column]`` grey levels, in channels-last memory."""
    pixels = parallel_map(lambda picture: picture.pixels(framing), pictures)
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


def check_pictures(paths: Sequence[Path], store: Store, *, quiet: bool = True) -> list[Picture]:
    """Reads every file that the cache does not know, and names all that cannot be used."""
    known = _KnownFiles(store)
    results: list[Picture | _Fault] = []
    is_brief = len(paths) <= _FILES_AT_ONCE
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        progress_bar("reading", len(paths), "images", quiet=quiet or is_brief) as bar,
    ):
        for span in spans(len(paths), _FILES_AT_ONCE):
            results += known.check(paths[span])
            bar.update(len(results) - bar.n)
    if faults := [result for result in results if isinstance(result, _Fault)]:
        raise InputError(f"cannot read {len(faults)} of the images: {_by_reason(faults)}")
    return [result for result in results if isinstance(result, Picture)]


class _KnownFiles:
    """The contents that were found sound, and which of them an unchanged file holds."""

    def __init__(self, store: Store) -> None:
        self._sound = open_column(store, make_key("image"))
        self._digests = open_column(store, make_key("image", rows="stamps"))

    def check(self, paths: Sequence[Path]) -> list[Picture | _Fault]:
        stamps = {path: _stamp(path) for path in paths}
        found: dict[Path, Picture | _Fault] = {}
        if unchanged := [path for path in stamps if stamps[path] in self._digests]:
            digests = self._digests.get([stamps[path] for path in unchanged])["digest"]
            for path, each in zip(unchanged, digests, strict=True):
                found[path] = Picture(str(path), each.tobytes().hex())
        unread = [path for path in stamps if path not in found]
        found.update(zip(unread, parallel_map(self._read, unread), strict=True))
        self._keep([(stamps[p], each) for p in unread if isinstance(each := found[p], Picture)])
        return [found[path] for path in paths]

    def _read(self, path: Path) -> Picture | _Fault:
        try:
            if not path.is_file() or path.stat().st_size > _MOST_BYTES:
                return _Fault(path, "over 1 GiB" if path.is_file() else "no such file")
            content = path.read_bytes()
            picture = Picture(str(path), digest_bytes(content))
            if picture.digest not in self._sound:
                _decode(content)
        except Image.UnidentifiedImageError:
            return _Fault(path, f"not a {', '.join(_FORMATS)} image")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return _Fault(path, str(error))
        return picture

    def _keep(self, read: list[tuple[str, Picture]]) -> None:
        if new := [picture.digest for _, picture in read if picture.digest not in self._sound]:
            self._sound.put(new, {})
        if rows := {stamp: list(bytes.fromhex(each.digest)) for stamp, each in read if stamp}:
            self._digests.put(list(rows), {"digest": np.array(list(rows.values()), np.uint8)})


def _stamp(path: Path) -> str:
    """What any change to a file changes; nothing if it is so new that its clock might not move."""
    try:
        facts = path.stat()
    except OSError:
        return ""
    times = facts.st_mtime_ns, facts.st_ctime_ns
    if time.time_ns() - max(times) < _SETTLED_NANOSECONDS:
        return ""
    return digest(str(path.absolute()), facts.st_ino, facts.st_size, times)


def _by_reason(faults: list[_Fault]) -> str:
    """A whole set can fail for one reason, which is then given once."""
    paths = defaultdict(list)
    for fault in faults:
        paths[fault.reason].append(fault.path)
    return "; ".join(f"{listing(each)} ({reason})" for reason, each in paths.items())


def _decode(content: bytes) -> None:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    width, height = image.size
    if width * height > _MOST_PIXELS or max(image.size) > LONGEST_ASPECT * min(image.size):
        raise ValueError(
            f"{width} x {height} is past the limits of {_MOST_PIXELS:,} pixels "
            f"and sides of {LONGEST_ASPECT} to 1"
        )
    if image.mode in ("F", "LAB") or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError(f"its pixel type {image.mode} has no fixed conversion to RGB")
    # Pillow gives 16-bit colour an 8-bit mode, so only the decoder's arguments tell.
    is_deep = image.mode.startswith("I") or re.search(r";16[BLN]", str(image.tile))
    # A JPEG decoded at an eighth of its size is still read to its end.
    image.draft(None, (1, 1))
    image.load()
    if is_deep and is_lost_in_eight_bits(image):
        raise ValueError(
            "it uses under an eighth of its 16-bit range and would be nearly blank; convert the "
            "set to 8 bits, with one scale for all images"
        )
