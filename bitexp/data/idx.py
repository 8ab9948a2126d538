"""Finding and reading the four idx files of a data set."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from bitexp.errors import InputError, listing

_NAME = re.compile(
    r"(?P<set>.*?)(?P<side>train|t10k|test)-(?P<part>images|labels)[-.]idx\d-ubyte(\.gz)?", re.I
)
_ROLES = [(side, part) for side in ("train", "test") for part in ("images", "labels")]
_MOST_BYTES = 2**32


def find_idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """(train or test, images or labels) -> file, in the folder or up to two levels below it."""
    found: dict[tuple[str, str], dict[tuple[Path, str], Path]] = {role: {} for role in _ROLES}
    for pattern in ("*", "*/*", "*/*/*"):
        # In reverse, an unpacked file replaces its archive.
        for path in sorted(folder.glob(f"{pattern}[uU][bB][yY][tT][eE]*"), reverse=True):
            match = _NAME.fullmatch(path.name)
            hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if match and path.is_file() and not hidden:
                side = "train" if match["side"].lower() == "train" else "test"
                found[side, match["part"].lower()][path.parent, match["set"]] = path
        if all(found.values()):
            break
    for (side, part), paths in found.items():
        if not paths:
            example = (
                f"{'train' if side == 'train' else 't10k'}-{part}-idx{3 - 2 * (part == 'labels')}"
            )
            raise InputError(f"{folder} has no {side} {part} file, such as {example}-ubyte(.gz)")
        if len(paths) > 1:
            raise InputError(
                f"{folder} holds several data sets; pick one: {listing(paths.values())}"
            )
    return {role: next(iter(paths.values())) for role, paths in found.items()}


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """The bytes of an idx file, gzipped or not, in its own shape."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} is not an idx file of bytes in {dimensions} dimensions")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= _MOST_BYTES:
                raise InputError(f"{path} announces {size:,} bytes; the limits are 1 and 4 GiB")
            body = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if len(body) != size:
        fault = "is truncated" if len(body) < size else "has extra data"
        raise InputError(f"{path} {fault}: its header announces {size:,} bytes")
    return np.frombuffer(body, np.uint8).reshape(shape).copy()
