"""Taking a model and data as users give them, one batch at a time."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from bitexp.analysis.labels import output_positions
from bitexp.data.batching import rebatched, stacked, with_example
from bitexp.data.held import framed
from bitexp.data.held_set import with_each_image
from bitexp.data.items import as_positions
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import Scaling
from bitexp.data.sides import evaluation_data
from bitexp.data.streams import Batch, Stream, open_stream
from bitexp.errors import InputError
from bitexp.models import zoo
from bitexp.models.spec import LoadedModel, ModelSpec, Preprocessing, forget_models
from bitexp.models.subject import Subject
from bitexp.models.wrappers import unwrapped
from bitexp.settings.preprocessing import InputOptions

Channels = float | Sequence[float] | None

# Folding costs a few forward passes, which fewer images than this cannot repay.
FOLD_FROM = 16
_FEWEST_TO_JUDGE = 4


def scaling_of(options: InputOptions) -> Scaling:
    """The scaling that ``mean`` and ``std`` describe."""
    return Scaling(options.mean or (0.0,), options.std or (1.0,))


def with_own_preprocessing(
    model: Any, scaling: Scaling, *, are_floats: bool, are_pictures: bool
) -> LoadedModel | None:
    """A model by name, or a live one that is given pictures and knows how to prepare them.

    Unless it describes floats of the data, a ``scaling`` replaces the model's own.
    """
    if not isinstance(model, str) and not (are_pictures and zoo.describe(unwrapped(model)).framing):
        return None
    given = Preprocessing()
    if not (are_floats or scaling.is_identity):
        given = Preprocessing(scaling.mean, scaling.std)
    try:
        return ModelSpec.of(model, None, given, uuid.uuid4().hex).load()
    finally:
        forget_models()


@dataclass(frozen=True)
class Streamed:
    """A model, and the images and labels of the data in batches that suit it."""

    subject: Subject
    batches: Iterator[tuple[Tensor, list | None]]
    class_names: list[str] | None
    output_names: list[str] | None

    def labelled(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """The batches, with their labels as positions among the model's outputs."""
        outputs, positions = self.subject.classes, None
        if names := self.class_names:
            numbers = {name: number for number, name in enumerate(names)}
            found = output_positions(names, outputs, numbers=numbers, published=self.output_names)
            positions = np.array([found[name] for name in names])
        for images, labels in self.batches:
            numbers_given = _checked_positions(
                labels, outputs if positions is None else len(positions)
            )
            yield images, numbers_given if positions is None else positions[numbers_given]


def _checked_positions(labels: list | None, outputs: int) -> np.ndarray:
    if labels is None:
        raise InputError("the data has no labels; give one for each image")
    array = as_positions(labels)
    if array.max() >= outputs:
        raise InputError(
            f"labels run from {array.min()} to {array.max()}, "
            f"but the model has outputs 0 to {outputs - 1}"
        )
    return array


@contextmanager
def streamed(
    model: Any,
    data: Any,
    labels: Any,
    options: InputOptions,
    *,
    as_pixels: bool,
    needs_order: bool = False,
) -> Iterator[Streamed]:
    """Opens the data, and readies the model for as long as the context lasts.

    With ``as_pixels`` the batches lie in [0, 1], as an attack needs. Otherwise floats reach the
    model exactly as they came, whatever their range.
    """
    scaling = scaling_of(options)
    with own_randomness():
        stream = open_stream(evaluation_data(data), labels, needs_order=needs_order)
        first = next(stream.batches)
        stream = replace(stream, batches=chain([first], stream.batches))
        are_pictures = isinstance(first.images[0], Image.Image)
        are_floats = not are_pictures and first.images[0].is_floating_point()
        named = with_own_preprocessing(
            model, scaling, are_floats=are_floats, are_pictures=are_pictures
        )
        # A few images may all be brighter than the mean, but a batch of them hardly is.
        if are_floats and (named or as_pixels) and len(first.images) >= _FEWEST_TO_JUDGE:
            scaling.check_was_applied(min(float(image.min()) for image in first.images[:FOLD_FROM]))
        if named:
            pixels, framing = with_each_image(stream, scaling.to_pixels).batches, named.framing
            batches = stacked(pixels, partial(framed, framing=framing) if framing else None)
            subject = named.subject
        else:
            subject, batches = _readied(model, stream, scaling, as_pixels)
        subject = subject.limited_to(options.images_at_once)
        sized = rebatched(batches, subject.batch_size)
        if not named:
            convert = scaling.to_pixels if as_pixels else partial(_as_inputs, scaling)
            sized = ((convert(images), some) for images, some in sized)
        with subject.in_use():
            names = None if labels is not None else stream.class_names
            yield Streamed(subject, sized, names, named.class_names if named else None)


def _readied(
    model: Any, stream: Stream, scaling: Scaling, as_pixels: bool
) -> tuple[Subject, Iterator[Batch]]:
    example, batches = with_example(stacked(stream.batches, None), FOLD_FROM)
    fold = len(example) >= FOLD_FROM
    if as_pixels:
        return Subject(model, scaling.to_pixels(example), scaling, fold=fold), batches
    return Subject(model, _as_inputs(scaling, example), fold=fold), batches


def _as_inputs(scaling: Scaling, images: Tensor) -> Tensor:
    """Floats as they are, and grey levels as the model takes them."""
    if not images.is_floating_point():
        return images if scaling.is_identity else scaling.to_inputs(images)
    if not scaling.is_identity:
        scaling.to_pixels(images)
    elif not all(extreme.isfinite() for extreme in images.aminmax()):
        raise InputError("the images hold NaN or infinity")
    return images
