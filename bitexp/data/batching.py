"""Bringing a stream's images to tensors of one shape, in batches of the size that suits a model."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bitexp.data.colours import eight_bit
from bitexp.data.streams import Batch
from bitexp.errors import InputError


def picture_values(image: Image.Image, channels: int) -> Tensor:
    """A picture's grey levels as ``[channel, row, column]``."""
    return torch.from_numpy(np.atleast_3d(np.array(eight_bit(image, channels)))).permute(2, 0, 1)


def channels_of(image: Image.Image) -> int:
    """1 for a grey picture, and 3 for any other."""
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def stacked(batches: Iterable[Batch], convert: Callable[[Any], Tensor] | None) -> Iterator[Batch]:
    """Batches that are each one tensor, all of one shape.

    ``convert`` prepares each image. Without it, pictures get the channels of the first.
    """
    shape, channels = None, 0
    for batch in batches:
        images = batch.images
        if convert:
            images = list(map(convert, images))
        elif isinstance(images, list) and isinstance(images[0], Image.Image):
            channels = channels or max(map(channels_of, images))
            images = [picture_values(image, channels) for image in images]
        shapes = {i.shape for i in images} if isinstance(images, list) else {images.shape[1:]}
        shape = shape or min(shapes)
        if others := shapes - {shape}:
            raise InputError(
                f"the images differ in shape, as {tuple(shape)} and {tuple(min(others))}; resize "
                "them in the data set's transform, or give the model by name"
            )
        yield batch._replace(images=torch.stack(images) if isinstance(images, list) else images)


def with_example(batches: Iterator[Batch], count: int) -> tuple[Tensor, Iterator[Batch]]:
    """The first images of stacked batches, up to ``count``, and the whole stream again."""
    taken: list[Any] = []
    while sum(len(batch.images) for batch in taken) < count and (batch := next(batches, None)):
        taken.append(batch)
    example = torch.cat([batch.images[:count] for batch in taken])[:count]
    return example, chain(taken, batches)


def rebatched(batches: Iterable[Batch], size: int) -> Iterator[tuple[Tensor, list | None]]:
    """The images and labels of stacked batches, ``size`` at a time whatever size they came in."""
    waiting: list[tuple[Tensor, list | None]] = []
    count = 0
    for batch in batches:
        images: Any = batch.images
        start = 0
        while start < len(images):
            rows = slice(start, start + size - count)
            waiting.append((images[rows], batch.labels and batch.labels[rows]))
            start, count = rows.stop, count + len(waiting[-1][0])
            if count == size:
                yield _joined(waiting)
                waiting, count = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(parts: list[tuple[Tensor, list | None]]) -> tuple[Tensor, list | None]:
    if len(parts) == 1:
        return parts[0]
    labels = [label for _, some in parts for label in some or ()]
    return torch.cat([images for images, _ in parts]), labels or None
