"""The data of a sweep over a user's training: finding it, and getting it to workers."""

import pickle
import tempfile
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bitexp.data.digits import DigitSource
from bitexp.data.framing import Framing
from bitexp.data.labelled import load_pixels, pictures_of
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import to_levels
from bitexp.data.training_set import TrainingSet
from bitexp.errors import InputError, one_line
from bitexp.experiments.image_data import open_images, read_splits
from bitexp.experiments.user_code import NamedFunction, names_code
from bitexp.functions.analyse import Examples, scaling_for
from bitexp.settings.images import ImageSettings
from bitexp.settings.measures import AnalysisOptions
from bitexp.settings.train import TrainSettings
from bitexp.settings.user_function import pickled_with_code
from bitexp.store import Store, digest, digest_bytes


def read_training_set(settings: TrainSettings, store: Store, attempt: str) -> TrainingSet:
    """Whatever ``data`` names or is, checked."""
    data = settings.data
    if names_code(data):
        data = _returned_by(NamedFunction.find(data).bound({}), settings.seed)
    elif isinstance(data, str):
        data = _pictures(settings, store) if settings.size else _digits(data, store, attempt)
    elif settings.size:
        raise InputError("size is for a folder of pictures; a data set resizes in its transform")
    return TrainingSet.read(data, scaling_for(settings.analysis_options), settings.seed)


def _returned_by(function: NamedFunction, seed: int) -> Any:
    try:
        with own_randomness(seed):
            return function.call()
    except Exception as error:
        raise InputError(f"{function} failed: {one_line(error)}") from error


def _digits(name: str, store: Store, attempt: str) -> tuple[Any, Any]:
    try:
        data = DigitSource.find(name, store.downloads, attempt).load()
    except InputError as error:
        raise InputError(f"{error}. For pictures, add --size") from None
    return (
        (data.train_images.reshape(-1, 1, *data.shape), data.train_labels),
        (data.test_images.reshape(-1, 1, *data.shape), data.test_labels),
    )


def _pictures(settings: TrainSettings, store: Store) -> tuple[Any, ...]:
    """Both sides in memory, with each class numbered by its place among the sorted names."""
    size: Any = settings.size
    reading = ImageSettings.parse({n: getattr(settings, n) for n in ("data", "seed", "quiet")})
    images = open_images(reading, store)
    sources = read_splits(images, images.classes, reading, store).tested
    numbers = {name: number for number, name in enumerate(images.classes)}
    labels = np.array([numbers[source.label] for source in sources])
    framing = Framing.plain(size[0], size[-1], settings.channels)
    levels = to_levels(load_pixels(pictures_of(sources), framing))
    is_test = np.array([source.is_test for source in sources])
    return tuple((levels[torch.from_numpy(side)], labels[side]) for side in (~is_test, is_test))


class SharedData:
    """A training set for all of a sweep's jobs. It reaches workers once, through the cache.

    ``modules`` are the user's own, whose code has to travel with it.
    """

    def __init__(
        self, sides: TrainingSet, options: AnalysisOptions, store: Store, modules: tuple[str, ...]
    ) -> None:
        self.sides, self._options, self._store, self._modules = sides, options, store, modules

    @cached_property
    def options_digest(self) -> str:
        """A digest of how networks are measured."""
        return digest(self._options.typed())

    @cached_property
    def examples(self) -> Examples:
        """The images on which networks are measured, read once in each process."""
        return Examples.read(self.sides.for_measures(self._options.seed), None, self._options)

    @cached_property
    def _written(self) -> tuple[Any, str]:
        """A file that lasts as long as this object, and its digest."""
        content = pickled_with_code((self.sides, self._options, self._store), self._modules)
        file = tempfile.NamedTemporaryFile(dir=self._store.entries, suffix=".partial")  # noqa: SIM115
        file.write(content)
        file.flush()
        return file, digest_bytes(content)

    def __reduce__(self) -> tuple[Any, ...]:
        file, content_digest = self._written
        return _read_shared, (file.name, content_digest)


@lru_cache(maxsize=1)
def _read_shared(path: str, content_digest: str) -> SharedData:
    content = Path(path).read_bytes()
    # A pickle is code, and others may be able to write to the cache.
    if digest_bytes(content) != content_digest:
        raise InputError(f"{path} changed while it was in use")
    sides, options, store = pickle.loads(content)
    return SharedData(sides, options, store, ())
