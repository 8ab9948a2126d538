"""Finding the image, the label and the file name in whatever a data set yields."""

import io
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bitexp.arrays import as_array, as_tensor
from bitexp.errors import InputError, listing

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs", "data")
LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class", "fine_label", "cls")
_NAME_KEYS = ("path", "file", "filename", "file_name", "image_path", "image_file_path")


class Item(NamedTuple):
    """One image or a batch of them, as the data gave it. What it did not give is ``None``."""

    image: Any
    label: Any = None
    name: Any = None


def unpack(item: Any) -> Item:
    """From an image, a pair of image and label, or a dictionary."""
    if isinstance(item, Mapping) and not _is_encoded(item):
        image, label, name = (
            next((item[key] for key in keys if key in item), None)
            for keys in (_IMAGE_KEYS, LABEL_KEYS, _NAME_KEYS)
        )
        if image is None:
            raise InputError(
                f"the data's items have the keys {listing(item)}; the image must be under one of "
                f"{listing(_IMAGE_KEYS)}"
            )
        return Item(image, label, name)
    if isinstance(item, list | tuple) and item and not _is_nested_numbers(item):
        name = item[2] if len(item) > 2 and _is_text(item[2]) else None
        return Item(item[0], item[1] if len(item) > 1 else None, name)
    return Item(item)


def _is_encoded(value: Any) -> bool:
    """Whether this is a Hugging Face image that has not been decoded."""
    return isinstance(value, Mapping) and set(value) == {"bytes", "path"}


def _is_nested_numbers(value: Any) -> bool:
    if isinstance(value, list) and value:
        return _is_nested_numbers(value[0]) and _is_nested_numbers(value[-1])
    return isinstance(value, int | float)


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)


def as_image(value: Any) -> Tensor | Image.Image:
    """One image, from a picture, its file or its numbers."""
    if _is_encoded(value):
        value = io.BytesIO(value["bytes"]) if value["bytes"] else value["path"]
    if isinstance(value, str | os.PathLike | io.BytesIO):
        try:
            with Image.open(value) as image:
                image.load()
                return image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read one of the images: {error}") from None
    return value if isinstance(value, Image.Image) else as_values(value)


def as_values(images: Any) -> Tensor:
    """Floats or 8-bit grey levels on the CPU, over the same memory where that is possible."""
    try:
        if not isinstance(images, Tensor):
            images = np.asarray(images)
            images = images.astype(np.float32) if images.dtype == object else images
        values = as_tensor(images).cpu()
    except (TypeError, ValueError):
        raise InputError(
            "the images must be numbers, pictures or files, in an array, a Dataset or a DataLoader"
        ) from None
    if values.is_floating_point() or values.dtype == torch.uint8:
        return values
    # Wider integers could be grey levels or not, so they are taken as the values that they are.
    return values.float()


def as_labels(labels: Any) -> list:
    """A plain label for each image. A column, or rows with a single 1, are read too."""
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
        labels = torch.stack(list(labels))
    try:
        array = as_array(labels)
    except ValueError:
        raise InputError("each image needs one label, which is a number or a name") from None
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    plain = array.tolist() if array.ndim == 1 else [None]
    if not all(issubclass(kind, int | float | str) for kind in set(map(type, plain))):
        raise InputError(f"expected one label for each image, got shape {array.shape}")
    return plain


def as_positions(labels: list) -> np.ndarray:
    """Labels that say which of a model's outputs each image is."""
    array = np.array(labels)
    if array.dtype.kind not in "biuf" or np.any(array != array.astype(np.int64)):
        raise InputError("labels must be whole numbers: each is the position of a model output")
    if np.any(array < 0):
        raise InputError(f"labels run from {array.min()}, but a model's outputs count from 0")
    return array.astype(np.int64)
