"""Unlabelled images as people have them at hand: files, folders, pictures, arrays and tensors."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bitexp.data.framing import Framing
from bitexp.data.held import channels_first, framed
from bitexp.data.items import as_values
from bitexp.data.layout import image_files
from bitexp.data.pictures import LONGEST_ASPECT, Picture, check_pictures
from bitexp.data.scaling import Scaling, to_levels
from bitexp.errors import InputError, printable
from bitexp.store import Store
from bitexp.threads import parallel_map


class LooseImages:
    """Every image is checked before any is used. ``names`` are paths, or else positions."""

    def __init__(self, images: Any, framing: Framing, store: Store) -> None:
        self._framing, found = framing, list(_each_image(images, framing.channels))
        if not found:
            raise InputError("there are no images to score")
        files = iter(check_pictures([each for each in found if isinstance(each, Path)], store))
        self.names = [
            printable(str(each)) if isinstance(each, Path) else str(position)
            for position, each in enumerate(found)
        ]
        self._images = [
            next(files) if isinstance(each, Path) else _checked(each, position)
            for position, each in enumerate(found)
        ]

    def load(self, rows: slice) -> Tensor:
        """``[image, channel, row, column]`` grey levels, resized and cropped."""
        framing = self._framing

        def one(image: Picture | Tensor | Image.Image) -> Tensor:
            if isinstance(image, Picture):
                return torch.from_numpy(image.pixels(framing).transpose(2, 0, 1).copy())
            return to_levels(framed(image, framing))

        return torch.stack(parallel_map(one, self._images[rows]))


def _each_image(images: Any, channels: int) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike):
        yield from image_files([Path(images)])
    elif isinstance(images, np.ndarray | Tensor) and images.ndim > 1:
        yield from images if _is_batch(tuple(images.shape), channels) else [images]
    elif isinstance(images, Iterable) and not isinstance(images, bytes | np.ndarray | Tensor):
        for each in images:
            yield from _each_image(each, channels)
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        yield from _each_image(images.tolist(), channels)
    else:
        yield images


def _is_batch(shape: tuple[int, ...], channels: int) -> bool:
    """Three axes are one picture if one of the outer two can be its channels."""
    if len(shape) != 3 or shape[2] <= 4:
        return len(shape) > 3
    if channels == 1 and shape[0] in (3, 4):
        raise InputError(
            f"the shape {shape} could be {shape[0]} grey images or one in colour; add an axis"
        )
    return shape[0] not in (1, 3, 4)


def _checked(image: Any, position: int) -> Tensor | Image.Image:
    try:
        if isinstance(image, Image.Image):
            image.load()
            sides = image.size
        elif isinstance(image, np.ndarray | Tensor):
            image = channels_first(as_values(image))
            if image.ndim != 3 or len(image) not in (1, 3, 4) or not image.numel():
                raise InputError(f"its shape {tuple(image.shape)} is not that of a picture")
            if image.is_floating_point() and (image.max() > 1.01 or image.min() < -0.01):
                raise InputError("floats must lie in [0, 1], not normalised; or give uint8")
            image, sides = Scaling().to_pixels(image), image.shape[1:]
        else:
            raise InputError(f"a {type(image).__name__} is not a file, a picture or an array")
        if max(sides) > LONGEST_ASPECT * min(sides):
            raise InputError(f"its sides differ by more than {LONGEST_ASPECT} to 1")
    except (InputError, OSError) as error:
        raise InputError(f"cannot score image {position}: {error}") from None
    return image
