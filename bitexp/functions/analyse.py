"""Both papers' questions, asked of any PyTorch classifier."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from torch import Tensor, nn

from bitexp.analysis.labels import output_positions
from bitexp.autologging import NO_AUTOLOGGING
from bitexp.data.held_set import HeldSet, with_each_image
from bitexp.data.labelled import Source, load_pixels, pictures_of
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import Scaling
from bitexp.data.sides import split_data
from bitexp.data.streams import open_stream
from bitexp.errors import InputError, NotApplicableError
from bitexp.functions.streaming import FOLD_FROM, scaling_of, with_own_preprocessing
from bitexp.measures.analysis import Analysis
from bitexp.models.subject import Subject
from bitexp.pipeline.image_stores import MemoryImageStore
from bitexp.pipeline.steps import Pipeline
from bitexp.records import Record
from bitexp.settings.keywords import AnalysisKeywords
from bitexp.settings.measures import AnalysisOptions


def analyse_model(
    model: nn.Module | str, images: Any, labels: Any = None, **options: Unpack[AnalysisKeywords]
) -> Record:
    """Accuracy, robustness, separation by layer, attack detection, smearing and H_c in one record.

    ``images`` is an array, a Dataset, a DataLoader, a LightningDataModule or a Hugging Face data
    set; ``labels`` may be left out if it has its own. A measure that does not apply is skipped,
    with its reason in the record's ``notes``. The model is left as it was.
    """
    parsed = AnalysisOptions.parse(options)
    return Examples.read(images, labels, parsed).analyse(model)


def scaling_for(options: AnalysisOptions) -> Scaling:
    """How pixels become the model's inputs, by ``pixel_range`` or by ``mean`` and ``std``."""
    low, high = options.pixel_range
    if (low, high) == (0, 1):
        return scaling_of(options)
    return Scaling((-low / (high - low),), (1 / (high - low),))


@dataclass(frozen=True)
class Examples:
    """A user's images, read once and split, on which any number of models can be analysed."""

    held: HeldSet
    sources: list[Source]
    scaling: Scaling
    options: AnalysisOptions

    @classmethod
    def read(cls, data: Any, labels: Any, options: AnalysisOptions) -> "Examples":
        """Reads the data to its end, and refuses any that cannot be used."""
        scaling = scaling_for(options)
        with own_randomness(options.seed):
            sides = [side for side in split_data(data) if side is not None]
            if len(sides) == 2 and (labels is not None or options.test_rows):
                raise InputError("the data has its own split, so it takes no labels or test_rows")
            reshape = partial(_reshaped, options.input_shape)
            held = HeldSet(
                (with_each_image(open_stream(side, labels), reshape) for side in sides),
                scaling,
                class_names=_names(options),
                per_class=options.images_per_class,
            )
        if not held.is_labelled:
            raise InputError("the data has no labels; give one for each image")
        sources = held.sources(
            held.classes, seed=options.seed, drop_duplicates=True, test_rows=options.test_rows
        )
        if len(sources) < 2:
            raise InputError("expected two or more images")
        return cls(held, sources, scaling, options)

    def analysis(self, model: Any) -> Analysis:
        """The analysis of a model, with every input checked and nothing long done yet."""
        framing, published, sources = None, None, self.sources
        came_as = {"are_floats": self.held.are_floats, "are_pictures": self.held.are_pictures}
        if named := with_own_preprocessing(model, self.scaling, **came_as):
            subject, framing, published = named.subject, named.framing, named.class_names
        else:
            subject, sources = self._fitted_to(model)
        subject = subject.limited_to(self.options.images_at_once)
        outputs = self._outputs(subject, published)
        classes = self.held.classes
        if not isinstance(outputs, str):
            classes = sorted(classes, key=outputs.__getitem__)
        pipeline = Pipeline(lambda _: subject, MemoryImageStore(), framing, self.options.seed)
        has_own_split = self.held.has_own_split or bool(self.options.test_rows)
        analysis = Analysis(pipeline, sources, classes, outputs, has_own_split, self.options)
        analysis.check()
        return analysis

    @NO_AUTOLOGGING
    def analyse(self, model: Any) -> Record:
        """Every measure of a model."""
        record = self.analysis(model).run()
        record.params = self.options.typed()
        record.notes = [*self.held.notes, *record.notes]
        return record

    def _fitted_to(self, model: Any) -> tuple[Subject, list[Source]]:
        """The subject, and the sources with their channels where the model has them."""
        if self.held.shape is None:
            raise InputError(
                "the images differ in shape; resize them in the data set's transform, or give the "
                "model by name"
            )

        def subject_for(sources: list[Source]) -> Subject:
            example = load_pixels(pictures_of(sources[:3]), None)
            return Subject(model, example, self.scaling, fold=len(sources) >= FOLD_FROM)

        subject = subject_for(self.sources)
        if not subject.moves_channels:
            return subject, self.sources
        # An attack's random start must not depend on how the user's array was arranged.
        moved = [replace(s, picture=s.picture.with_channels_first()) for s in self.sources]  # type: ignore[union-attr]
        return subject_for(moved), moved

    def _outputs(self, subject: Subject, published: list[str] | None) -> dict[str, int] | str:
        held, given = self.held, _names(self.options)
        try:
            count = subject.classes
        except NotApplicableError as reason:
            return str(reason)
        try:
            return output_positions(
                held.classes, count, numbers=held.numbers, given=given, published=published
            )
        except NotApplicableError as reason:
            needs_outputs = {"accuracy", "robustness", "h_c"} & set(self.options.measures)
            if needs_outputs and not held.has_class_names:
                raise InputError(str(reason)) from None
            return str(reason)


def _names(options: AnalysisOptions) -> list[str] | None:
    return [str(name) for name in options.class_names] if options.class_names else None


def _reshaped(shape: tuple[int, ...] | None, images: Tensor) -> Tensor:
    if not shape:
        return images
    if math.prod(shape) != images[0].numel():
        raise InputError(f"input_shape {shape} does not fit rows of {images[0].numel()} values")
    # Reshaping an image whose axes are in another order would scramble it.
    sides = [side for side in images.shape[1:] if side > 1]
    fits = sides in ([int(np.prod(shape))], [side for side in shape if side > 1])
    return images.reshape(-1, *shape) if fits else images
