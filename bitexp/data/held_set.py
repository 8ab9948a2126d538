"""A user's data object, read once and offered to the experiments as a folder would be."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bitexp.data.held import HeldImages, channels_first, hold
from bitexp.data.labelled import UNLABELLED, Source, split_sources
from bitexp.data.scaling import Scaling
from bitexp.data.streams import Batch, Stream
from bitexp.errors import InputError


class HeldSet:
    """The images of one stream, or of a training stream and a test stream.

    ``classes`` names the labels. Where those are numbers, ``numbers`` gives each class's.
    ``shape`` is the shape of every image, if they all have the same.
    """

    def __init__(
        self,
        streams: Iterable[Stream],
        scaling: Scaling,
        *,
        class_names: list[str] | None = None,
        per_class: int | None = None,
        folder: Path | None = None,
    ) -> None:
        streams = list(streams)
        self.has_own_split, self.notes = len(streams) == 2, list[str]()
        names = ["train", "test"] if self.has_own_split else ["row"]
        self._sides = [
            hold(stream, scaling, side=name, per_class=per_class, folder=folder)
            for stream, name in zip(streams, names, strict=True)
        ]
        shapes = {picture.shape for side in self._sides for picture in side.pictures}
        self.are_pictures = any(side.are_pictures for side in self._sides)
        if self.are_pictures and len(shapes) == 2 and len({shape[1:] for shape in shapes}) == 1:
            # Sets of photographs hold a few grey ones.
            shapes = {max(shapes)}
            for side in self._sides:
                side.pictures = [replace(p, coloured=p.shape[0] == 1) for p in side.pictures]
        self.shape = min(shapes) if len(shapes) == 1 else None
        self.are_floats = any(side.are_floats for side in self._sides)
        self.numbers: dict[str, int] = {}
        self._labels = [self._named(side, class_names) for side in self._sides]
        found = {label for labels in self._labels for label in labels}
        self.classes = sorted(found, key=lambda name: (self.numbers.get(name, 0), name))
        self.has_class_names = bool(self._sides[0].class_names)
        self.is_labelled = all(side.labels[0] is not None for side in self._sides)

    def _named(self, side: HeldImages, class_names: list[str] | None) -> list[str]:
        names = side.class_names or self._sides[0].class_names
        given = set(side.labels)
        # Labels such as 3 and 8 may be the very names, and are then no positions among them.
        if class_names and not names and not any(n.lstrip("-").isdigit() for n in class_names):
            names = class_names
        name_of: dict[Any, str] = {}
        for label in given:
            if label is None or isinstance(label, str):
                name_of[label] = UNLABELLED if label is None else label
            elif not float(label).is_integer():
                raise InputError(f"labels must be whole numbers or names, not {label}")
            else:
                number = int(label)
                name_of[label] = (
                    names[number] if names and 0 <= number < len(names) else str(number)
                )
                # A test side that lacks a class numbers the rest differently. Training's stand.
                if side.class_names in (None, self._sides[0].class_names):
                    self.numbers[name_of[label]] = number
        return [name_of[label] for label in side.labels]

    def sources(
        self,
        classes: Iterable[str],
        *,
        seed: int,
        drop_duplicates: bool,
        test_rows: Iterable[int] | None = None,
    ) -> list[Source]:
        """The classes' images, split by the data, else by ``test_rows``, else by the seed."""
        pictures = [picture for side in self._sides for picture in side.pictures]
        labels = [label for side in self._labels for label in side]
        if self.has_own_split:
            test_rows = range(len(self._labels[0]), len(labels))
        tested = None if test_rows is None else set(test_rows)
        if tested and max(tested) >= len(labels):
            raise InputError(
                f"test_rows goes up to {max(tested)}, but there are {len(labels)} rows"
            )
        wanted = set(classes)
        rows = [row for row, label in enumerate(labels) if label in wanted]
        sources, notes = split_sources(
            [pictures[row] for row in rows],
            [labels[row] for row in rows],
            [pictures[row].path for row in rows],
            None if tested is None else [row in tested for row in rows],
            seed=seed,
            drop_duplicates=drop_duplicates,
        )
        self.notes += notes
        return sources


def with_each_image(stream: Stream, change: Callable[[Tensor], Tensor]) -> Stream:
    """The stream with a change made to each of its tensors of images."""

    def changed(batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            images = batch.images
            if isinstance(images, Tensor):
                yield batch._replace(images=change(images))
            else:
                each = [change(i[None])[0] if isinstance(i, Tensor) else i for i in images]
                yield batch._replace(images=each)

    return replace(stream, batches=changed(stream.batches))


def as_planes(images: Tensor) -> Tensor:
    """A batch as ``[image, channel, row, column]``, unless its images are flat rows."""
    first = channels_first(images[0])
    if first.ndim > images[0].ndim:
        return images[:, None]
    return images if first.shape == images.shape[1:] else images.permute(0, 3, 1, 2)
