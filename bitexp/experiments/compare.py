"""The comparison of models: a trial is a model, and the sweep holds their layers side by side."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

from bitexp.analysis.labels import output_positions
from bitexp.bits.similarity import alignment, centred_gram
from bitexp.data.folders import ImageFolder
from bitexp.data.held_set import HeldSet
from bitexp.data.labelled import AnyPicture, Source, digest_sources, pictures_of
from bitexp.errors import InputError, NotApplicableError, redact
from bitexp.experiments.base import Axis, Experiment, Progress, Stage
from bitexp.experiments.image_data import open_images, read_splits
from bitexp.experiments.image_jobs import filling, under_lightning
from bitexp.experiments.studied_models import (
    StudiedModel,
    digests_of,
    is_published,
    preprocessing_for,
    study_model,
)
from bitexp.measures.analysis import Analysis, combined
from bitexp.models.layers import Tap
from bitexp.models.spec import Preprocessing
from bitexp.pipeline.quantities import Quantity
from bitexp.records import NOT_ENOUGH_DATA, Point, Record, SimilarityRow
from bitexp.settings.images import CompareSettings
from bitexp.settings.measures import MEASURES, MeasureOptions
from bitexp.settings.objects import name_of
from bitexp.store import Store, digest, make_key

_OWN_WEIGHTS = "-"
_FEWEST_CKA_IMAGES = 4


@dataclass(frozen=True)
class _Contender:
    """A model with its analysis. ``taps`` is empty if it has no gates."""

    model: StudiedModel
    analysis: Analysis
    taps: list[Tap]
    by_products: list[Quantity]
    notes: list[str]


@dataclass(frozen=True)
class Measure:
    """A job that takes one measure of one model."""

    analysis: Analysis
    name: str
    key: str

    @property
    def units(self) -> int:
        """Its images."""
        return len(self.analysis.sources)

    def run(self, store: Store, progress: Progress) -> None:
        """Stores the measure's record. What it finds for each image is kept as it goes."""
        pipeline = under_lightning(self.analysis.pipeline, progress, self.units)
        record = replace(self.analysis, pipeline=pipeline).measure(self.name)
        store.put_record(replace(record, key=self.key))


@dataclass(frozen=True, kw_only=True)
class Compare(Experiment):
    """Every model sees the same images and the same split. CKA is on ``aligned``."""

    kind = "compare"

    settings: CompareSettings
    contenders: dict[str, _Contender]
    aligned: list[AnyPicture]

    @classmethod
    def build(cls, settings: CompareSettings, store: Store) -> Self:
        """Reads the images, and checks each model against them."""
        images, entries = open_images(settings, store), _entries(settings)
        sources = read_splits(images, images.classes, settings, store).tested
        are_all_published = all(is_published(*entry) for entry in entries.values())
        contenders = {}
        for label, (model, weights) in entries.items():
            published = is_published(model, weights)
            preprocessing = preprocessing_for(settings, images, model, weights)
            if published and not are_all_published:
                # The settings are there for the models that have no preprocessing of their own.
                preprocessing = Preprocessing()
            try:
                studied = study_model(model, weights, preprocessing, settings, store)
                contenders[label] = _contender(studied, images, sources, settings)
            except InputError as error:
                raise InputError(f"{label}: {error}") from error.__cause__
        tested = pictures_of([source for source in sources if source.is_test])
        models = [contender.model for contender in contenders.values()]
        return cls(
            store=store,
            title=" vs ".join(contenders)[:120],
            axes={"model": Axis("models", tuple(contenders))},
            digests=digests_of(models)
            | {"data": digest_sources(sources)}
            | settings.attack_digests,
            metrics=[metric for name in settings.measures for metric in settings.metrics_of(name)],
            notes=[*dict.fromkeys(model.describe() for model in models), *images.notes],
            validating=False,
            settings=settings,
            contenders=contenders,
            aligned=tested[:: math.ceil(len(tested) / settings.cka_images) or 1],
        )

    def _measure_keys(self, point: Point) -> dict[str, str]:
        contender = self.contenders[point["model"]]
        return {
            name: make_key(
                "measure",
                **contender.model.parts(),
                measure=name,
                options={each: getattr(self.settings, each) for each in MEASURES[name].options},
                images=self.digests["data"],
                has_own_split=contender.analysis.has_own_split,
                outputs=contender.analysis.outputs,
            )
            for name in self.settings.measures
        }

    def key(self, point: Point) -> str:
        """The model's measures."""
        return make_key("compare", measures=self._measure_keys(point), point=point)

    def is_done(self, point: Point) -> bool:
        """Whether every measure of the model is in the store."""
        return all(key in self.store for key in self._measure_keys(point).values())

    def plan(self, points: list[Point]) -> list[Stage]:
        """Model by model, so that each is loaded once: one pass for its bits, then its measures."""
        stages, needs_bits = [], self._similarity_key(list(self.contenders)) not in self.store
        for point in points:
            label, contender = point["model"], self.contenders[point["model"]]
            analysis = contender.analysis
            keys = {n: key for n, key in self._measure_keys(point).items() if key not in self.store}
            pictures = self.aligned if needs_bits else []
            if "fiedler" in keys and not (self.settings.groups or self.settings.class_pairs):
                pictures = pictures_of(analysis.sources)
            if contender.taps:
                wanted = [*contender.taps, *contender.by_products]
                stages.append(filling(f"{label}: bits", analysis.pipeline, pictures, wanted))
            stages += [
                Stage(f"{label}: {name}", "images", [Measure(analysis, name, key)])
                for name, key in keys.items()
            ]
        return stages

    def record(self, point: Point) -> Record:
        """The model's measures in one record, with its separation as a curve."""
        record = combined(list(map(self.store.get_record, self._measure_keys(point).values())))
        record.notes = [*self.contenders[point["model"]].notes, *record.notes]
        for name, curve in (("fiedler_accuracy", "accuracy"), ("probe_accuracy", "probe_accuracy")):
            rows: Any = record.tables.get("layers", [])
            record.histories[f"{curve}_by_layer"] = [
                (r["layer"], r[name]) for r in rows if name in r
            ]
        return record

    def _similarity_key(self, labels: list[str]) -> str:
        contenders = [self.contenders[label] for label in labels]
        return make_key(
            "similarity",
            labels=labels,
            models=[contender.model.parts() for contender in contenders],
            layers=[[tap.parts() for tap in contender.taps] for contender in contenders],
            images=digest([picture.digest for picture in self.aligned]),
            form=self.settings.cka,
        )

    def summary(self, trials: list[Record]) -> Record:
        """The CKA of every pair of models, layer by layer."""
        labels = [trial.params["model"] for trial in trials]
        key = self._similarity_key(labels)
        if key not in self.store:
            self.store.put_record(replace(self._similarities(labels), key=key))
        return self.store.get_record(key)

    def _similarities(self, labels: list[str]) -> Record:
        if len(self.aligned) < _FEWEST_CKA_IMAGES:
            return Record(notes=[f"CKA skipped: {NOT_ENOUGH_DATA}: it needs four test images"])
        gated = {label: each for label in labels if (each := self.contenders[label]).taps}
        notes = [
            f"CKA leaves out {label}, which has no bits." for label in labels if label not in gated
        ]
        grams, unbiased = {}, self.settings.cka == "unbiased"
        for label, contender in gated.items():
            pipeline = contender.analysis.pipeline
            pipeline.fill(self.aligned, wanted=contender.taps)
            layers = (pipeline.bits(self.aligned, tap) for tap in contender.taps)
            grams[label] = [centred_gram(bits, unbiased=unbiased) for bits in layers]
        rows = []
        for a, b in list(combinations(gated, 2)) or [(label, label) for label in gated]:
            for tap_a, values in zip(gated[a].taps, alignment(grams[a], grams[b]), strict=True):
                rows += [
                    SimilarityRow(
                        model_a=a,
                        layer_a=tap_a.position,
                        model_b=b,
                        layer_b=tap_b.position,
                        cka=None if math.isnan(value) else value,
                    )
                    for tap_b, value in zip(gated[b].taps, values.tolist(), strict=True)
                ]
        return Record(metrics={"cka_images": len(self.aligned)}, tables={"cka": rows}, notes=notes)

    def trial_name(self, point: Point) -> str:
        """The model's label."""
        return point["model"]


def _entries(settings: CompareSettings) -> dict[str, tuple[Any, str | None]]:
    """Label -> a model and its weights file. A label is as short as tells them apart."""
    files = [None if file == _OWN_WEIGHTS else file for file in settings.weights]
    models = list(settings.models)
    is_one_model = len(models) == 1 and len(files) > 1
    entries: dict[str, tuple[Any, str | None]] = {}
    uses: Counter[str] = Counter()
    for (label, model), file in zip(
        models * len(files) if is_one_model else models, files or [None] * len(models), strict=True
    ):
        name = label or redact(name_of(model)).strip("<>")
        if file and (is_one_model or not label):
            name = file if is_one_model else f"{name} {file}"
        uses[name] += 1
        entries[name if uses[name] == 1 else f"{name} ({uses[name]})"] = model, file
    return entries


def _contender(
    model: StudiedModel,
    images: ImageFolder | HeldSet,
    sources: list[Source],
    settings: CompareSettings,
) -> _Contender:
    outputs, notes = _outputs(model, images, settings)
    present = {source.label for source in sources}
    classes = [name for name in images.classes if name in present]
    # A job takes these to its worker, so they leave out the data and the other models.
    options = MeasureOptions.model_construct(
        **{name: getattr(settings, name) for name in MeasureOptions.model_fields}
    )
    analysis = Analysis(model.pipeline, sources, classes, outputs, images.has_own_split, options)
    # Checks run where the model was loaded, since the workers' device may not be here.
    here = replace(analysis, pipeline=replace(model.pipeline, model=lambda _: model.subject))
    here.check()
    try:
        taps = model.subject.choose_taps(settings.layers)
    except NotApplicableError:
        taps = []
    return _Contender(model, analysis, taps, here.by_products, notes)


def _outputs(
    model: StudiedModel, images: ImageFolder | HeldSet, settings: CompareSettings
) -> tuple[dict[str, int] | str, list[str]]:
    """Each class's output, or the reason that there is none; and a note if that was assumed."""
    classes, subject = images.classes, model.subject
    given = [str(name) for name in settings.class_names or ()]
    numbers = {name: int(name) for name in classes if name.isdecimal()}
    numbers |= images.numbers if isinstance(images, HeldSet) else {}
    try:
        outputs = subject.classes
    except NotApplicableError as reason:
        return str(reason), []
    try:
        published = model.spec.load().class_names
        return output_positions(
            classes, outputs, numbers=numbers, given=given, published=published
        ), []
    except NotApplicableError as reason:
        if len(classes) != outputs:
            return str(reason), []
    note = "The outputs are taken to be the classes in alphabetical order, as ImageFolder has them."
    return {name: index for index, name in enumerate(sorted(classes))}, [note]
