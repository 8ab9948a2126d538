"""Reading a stream once, and holding its images so that any of them can be read again.

One pass serves loaders that augment and streams that cannot restart. The pixels go to a temporary
file, so memory grows only by a digest, a label and a name for each image.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bitexp.data.batching import channels_of, picture_values
from bitexp.data.framing import Framing
from bitexp.data.scaling import Scaling, to_levels
from bitexp.data.streams import Batch, Stream
from bitexp.errors import InputError, printable
from bitexp.store import digest_bytes
from bitexp.threads import spans

# Floats this close to a grey level, in grey levels, were 8-bit pixels before they were scaled.
_ON_A_LEVEL = 1e-3
_VALUES_AT_ONCE = 2**20
Values = TypeVar("Values", Tensor, np.ndarray)


class Spool:
    """A temporary file of pixels that lasts as long as this object. Workers read it by its path."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.NamedTemporaryFile(dir=folder, suffix=".partial")  # noqa: SIM115
        self.path = self._file.name

    def __getstate__(self) -> dict[str, str]:
        return {"path": self.path}

    def append(self, pixels: np.ndarray) -> int:
        """Writes an image, and returns where it starts."""
        start = self._file.tell()
        try:
            self._file.write(pixels.data)
            self._file.flush()
        except OSError as error:
            folder = Path(self.path).parent
            raise InputError(f"cannot hold the data's images in {folder}: {error}") from None
        return start


@dataclass(frozen=True, slots=True)
class HeldPicture:
    """An image's pixels, as grey levels or as floats in [0, 1]: an array, or a part of a spool."""

    path: str
    digest: str
    shape: tuple[int, ...]
    dtype: str
    place: np.ndarray | tuple[Spool, int] = field(compare=False)
    rounded: bool = False
    transposed: bool = False
    coloured: bool = False

    def in_eight_bits(self) -> "HeldPicture":
        """The image rounded to grey levels, as its attacked twins are."""
        if self.dtype == "uint8" or self.rounded:
            return self
        return replace(self, digest=f"{self.digest}-rounded", rounded=True)

    def with_channels_first(self) -> "HeldPicture":
        """The image with its last axis moved to the front."""
        return replace(self, transposed=True)

    def values(self, framing: Framing | None) -> np.ndarray:
        """The pixels, framed unless they have the framing's shape already."""
        if isinstance(self.place, np.ndarray):
            pixels = self.place
        else:
            spool, start = self.place
            pixels = np.fromfile(spool.path, self.dtype, math.prod(self.shape), offset=start)
            pixels = pixels.reshape(self.shape)
        if self.transposed:
            pixels = pixels.transpose(2, 0, 1)
        if self.coloured:
            pixels = pixels.repeat(3, axis=0)
        if self.rounded:
            pixels = to_levels(torch.from_numpy(pixels)).numpy()
        return pixels if framing is None else framed(torch.from_numpy(pixels), framing).numpy()


def channels_first(image: Values) -> Values:
    """An image as ``[channel, row, column]``, from that or from one of the other usual forms."""
    if image.ndim == 3 and image.shape[2] <= 4 < image.shape[0]:
        return image.swapaxes(0, 2).swapaxes(1, 2)
    return image[None] if image.ndim == 2 else image


def framed(image: Tensor | Image.Image, framing: Framing) -> Tensor:
    """A picture, or its pixels, resized and cropped to ``[channel, row, column]``."""
    if isinstance(image, Tensor):
        image = channels_first(image)
        if image.shape == (framing.channels, framing.height, framing.width):
            return image
        if image.ndim != 3 or len(image) not in (1, 3, 4):
            raise InputError(f"images of shape {tuple(image.shape)} cannot be resized as pictures")
        image = Image.fromarray(to_levels(image).permute(1, 2, 0).squeeze(2).numpy())
    return torch.from_numpy(framing.apply(image).transpose(2, 0, 1).copy())


@dataclass
class HeldImages:
    """A stream's images with their labels.

    They came as a model's inputs if they ``are_floats``, else as pictures or as grey levels.
    """

    pictures: list[HeldPicture] = field(default_factory=list)
    labels: list = field(default_factory=list)
    class_names: list[str] | None = None
    are_floats: bool = False
    are_pictures: bool = False


def hold(
    stream: Stream,
    scaling: Scaling,
    *,
    side: str = "",
    per_class: int | None = None,
    folder: Path | None = None,
) -> HeldImages:
    """Reads a stream to its end, undoing the ``scaling`` of its floats.

    Only the first ``per_class`` images of a class are held. Images without a file are named by
    their ``side`` and row.
    """
    held, counts = HeldImages(class_names=stream.class_names), Counter[Any]()
    spool = None if stream.in_memory else Spool(folder)
    row, least = 0, math.inf
    for batch in stream.batches:
        labels = batch.labels or [None] * len(batch.images)
        index = 0
        held.are_pictures |= isinstance(batch.images[0], Image.Image)
        for inputs in _pieces(batch):
            if inputs.is_floating_point():
                held.are_floats, least = True, min(least, float(inputs.min()))
            for pixels in _compact(scaling.to_pixels(inputs)):
                label = labels[index]
                counts[label] += 1
                if per_class is None or counts[label] <= per_class:
                    name = _name(stream, batch, index, row) or f"{side} {row}".strip()
                    held.pictures.append(_picture(name, pixels, spool))
                    held.labels.append(label)
                index, row = index + 1, row + 1
    scaling.check_was_applied(least)
    return held


def _pieces(batch: Batch) -> Iterable[Tensor]:
    """A batch as tensors that are small enough to convert without a rise in memory."""
    if isinstance(batch.images, Tensor):
        size = max(1, _VALUES_AT_ONCE // batch.images[0].numel())
        return (batch.images[span] for span in spans(len(batch.images), size))
    return (
        (picture_values(each, channels_of(each)) if isinstance(each, Image.Image) else each)[None]
        for each in batch.images
    )


def _compact(pixels: Tensor) -> list[np.ndarray]:
    """Each image as grey levels if that loses nothing, so its digest is the same in any form."""
    pixels = pixels.contiguous()
    if not pixels.is_floating_point():
        return list(pixels.numpy())
    scaled = pixels * 255
    levels = scaled.round()
    is_exact = scaled.sub_(levels).abs_().flatten(1).amax(dim=1) < _ON_A_LEVEL
    forms = zip(levels.to(torch.uint8).numpy(), pixels.numpy(), is_exact.tolist(), strict=True)
    return [exact_form if exact else floats for exact_form, floats, exact in forms]


def _name(stream: Stream, batch: Batch, index: int, row: int) -> str:
    name = stream.files[row] if stream.files else batch.names[index] if batch.names else ""
    return printable(str(name))


def _picture(name: str, pixels: np.ndarray, spool: Spool | None) -> HeldPicture:
    # The digest decides the side of the split, which the order of the axes should not.
    planes = channels_first(pixels)
    digest = digest_bytes(str(planes.shape).encode(), np.ascontiguousarray(planes))
    place = (spool, spool.append(pixels)) if spool else pixels
    return HeldPicture(name, digest, pixels.shape, pixels.dtype.name, place)
