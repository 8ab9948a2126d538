"""Small labelled grey images, held in memory."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from bitexp.data.idx import find_idx_files, read_idx
from bitexp.data.sources import IDX_SETS, locate, mnist_5k
from bitexp.data.splits import hold_out
from bitexp.errors import InputError
from bitexp.store import digest_bytes

# The sparse kernel keeps a pixel's position in 16 bits.
_MOST_PIXELS = 2**16 - 1


@dataclass(frozen=True)
class Digits:
    """Images are ``[image, pixel]`` grey levels. Labels are positions in ``classes``."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    classes: np.ndarray
    shape: tuple[int, ...]

    @cached_property
    def digest(self) -> str:
        """A digest of the images, the labels and the split."""
        arrays = (self.train_images, self.train_labels, self.test_images, self.test_labels)
        return digest_bytes(*arrays, self.classes, str(list(self.shape)).encode())


@dataclass(frozen=True)
class DigitSource:
    """How any process gets the data. ``sweep`` is new for each sweep, so files are read anew."""

    location: str
    sweep: str
    validation_seed: int | None = None

    @classmethod
    def find(cls, source: str, downloads: Path, sweep: str) -> "DigitSource":
        """The source that a name or a folder means, fetched if it has to be."""
        if source.lower() == "mnist-5k":
            return cls("mnist-5k", sweep)
        return cls(str(locate(source, IDX_SETS, downloads, "mnist-5k")), sweep)

    def load(self) -> Digits:
        """The data, which the last two sources keep in memory."""
        return _load(self)


@lru_cache(maxsize=2)
def _load(source: DigitSource) -> Digits:
    if source.validation_seed is not None:
        whole = DigitSource(source.location, source.sweep).load()
        images = whole.train_images.reshape(-1, *whole.shape)
        labels = whole.classes[whole.train_labels]
        held = hold_out(labels.tolist(), range(len(labels)), source.validation_seed)
    elif source.location == "mnist-5k":
        images, labels, held = mnist_5k()
    else:
        return _digits(source, *_read_folder(Path(source.location)))
    return _digits(source, images[~held], labels[~held], images[held], labels[held])


def _read_folder(folder: Path) -> list[np.ndarray]:
    files, arrays = find_idx_files(folder), []
    for side in ("train", "test"):
        images, labels = read_idx(files[side, "images"], 3), read_idx(files[side, "labels"], 1)
        if len(images) != len(labels):
            raise InputError(
                f"{files[side, 'images']} holds {len(images):,} images, "
                f"but {files[side, 'labels']} holds {len(labels):,} labels"
            )
        arrays += [images, labels]
    if arrays[0].shape[1:] != arrays[2].shape[1:]:
        raise InputError(
            f"the images of {files['train', 'images']} and {files['test', 'images']} differ in size"
        )
    return arrays


def _digits(source: DigitSource, *arrays: np.ndarray) -> Digits:
    train_images, train_labels, test_images, test_labels = arrays
    classes = np.unique(train_labels)
    if len(classes) < 2 or not np.array_equal(classes, np.unique(test_labels)):
        raise InputError(f"{source.location} needs two or more classes, the same on both sides")
    if train_images[0].size > _MOST_PIXELS:
        raise InputError(f"the images of {source.location} have more than {_MOST_PIXELS:,} pixels")
    return Digits(
        train_images.reshape(len(train_images), -1),
        np.searchsorted(classes, train_labels),
        test_images.reshape(len(test_images), -1),
        np.searchsorted(classes, test_labels),
        classes,
        train_images.shape[1:],
    )
