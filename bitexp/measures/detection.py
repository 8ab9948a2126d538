"""Whether attacked images can be told from clean ones by their bits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bitexp.analysis.tracing_back import located_bits
from bitexp.attacks.base import grey_levels
from bitexp.attacks.linf import FGSM
from bitexp.data.labelled import AnyPicture, Source, in_eight_bits
from bitexp.detection.design import Design, DetectionOptions
from bitexp.detection.fitting import Detection
from bitexp.detection.methods import OURS
from bitexp.detection.samples import Kind, Samples, Version
from bitexp.errors import NotApplicableError
from bitexp.measures.analysis import Analysis
from bitexp.models.layers import Site, Tap
from bitexp.models.subject import Subject
from bitexp.pipeline.quantities import VERDICT, Quantity, Stability
from bitexp.pipeline.steps import Pipeline
from bitexp.pipeline.variants import CLEAN, Variant
from bitexp.records import Record, ScoreRow
from bitexp.stability.changes import HARMLESS

_NOT_PICTURES = "the images are not grey or RGB pictures of shape (channels, height, width)"


@dataclass(frozen=True)
class Readable:
    """What detection can read of a model: its embedding, its default ``gates``, and copies.

    Copies and harmless changes can be made only if it ``takes_pictures``.
    """

    latent: Site
    gates: tuple[Tap, ...]
    takes_pictures: bool

    @classmethod
    def of(cls, subject: Subject) -> "Readable":
        """Refuses a model that gives no logits or has no embedding."""
        subject.require_logits()
        if subject.latent is None:
            raise NotApplicableError("the model has no hidden layer to read an embedding from")
        shape = subject.image_shape
        gates = tuple(tap for tap in subject.taps if tap.default)
        return cls(subject.latent, gates, len(shape) == 3 and shape[0] in (1, 3))

    def quantities(self, features: str, tap: Tap | None) -> list[Quantity]:
        """What a detector on these features and its baselines need."""
        if features == "stability" and not self.takes_pictures:
            raise NotApplicableError(f"stability needs JPEG copies, but {_NOT_PICTURES}")
        wanted: list[Quantity] = [self.latent, VERDICT, *[Stability()] * self.takes_pictures]
        if features == "stability":
            return wanted + [Stability(self.gates, floats=True)] * bool(self.gates)
        return wanted + ([tap] if tap else [])


@dataclass(frozen=True)
class DetectionTask:
    """One detector's images, attacks and features.

    ``tap`` is the layer of selected bits. ``trained_on`` is ``attacks`` unless it is given.
    """

    pipeline: Pipeline
    readable: Readable
    tap: Tap | None
    sources: list[Source]
    attacks: Mapping[str, Variant]
    options: DetectionOptions
    trained_on: Mapping[str, Variant] = field(default_factory=dict)
    calibration: Sequence[AnyPicture] = ()

    @cached_property
    def pictures(self) -> list[AnyPicture]:
        """The clean images, 8-bit as their twins are, or rounding would give those away."""
        return [*(in_eight_bits(source.picture) for source in self.sources), *self.calibration]

    @property
    def quantities(self) -> list[Quantity]:
        """What has to be read of each image."""
        return self.readable.quantities(self.options.features, self.tap)

    @cached_property
    def design(self) -> Design:
        """Which images serve for what."""
        extra = len(self.calibration)

        def rows_of(attacks: Mapping[str, Variant]) -> dict[str, np.ndarray]:
            return {
                name: np.array(list(map(v.covers, self.pictures))) for name, v in attacks.items()
            }

        return Design(
            np.array([source.label for source in self.sources] + [""] * extra),
            [picture.digest for picture in self.pictures],
            np.array([source.is_test for source in self.sources] + [False] * extra),
            np.arange(len(self.pictures)) >= len(self.sources),
            rows_of(self.attacks),
            rows_of(self.trained_on or self.attacks),
            list(HARMLESS) if self.readable.takes_pictures else [],
            self.options,
        )

    def _variant(self, version: Version) -> Variant:
        if version.kind in (Kind.CLEAN, Kind.HARMLESS):
            return Variant(change=version.name or None)
        attacked, noise = {**self.attacks, **self.trained_on}[version.name].with_noise_twin()
        return attacked if version.kind == Kind.ATTACKED else noise

    def needs(self) -> Iterator[tuple[Version, Variant, list[AnyPicture]]]:
        """Each version that has to be read, and of which images."""
        for version, rows in self.design.needs().items():
            yield version, self._variant(version), [self.pictures[r] for r in np.flatnonzero(rows)]

    def samples(self, variant: Variant, pictures: Sequence[AnyPicture]) -> Samples:
        """A variant of some images, which must have been filled."""
        values: dict[str, np.ndarray] = {}
        for quantity in self.quantities:
            values |= self.pipeline.get(pictures, quantity, variant)
        values["latent"] = values.pop("units")
        return Samples(values, self.tap.size if self.tap else 0)

    def detection(self) -> Detection:
        """The fitting and scoring, on what the pipeline holds."""

        def load(version: Version, rows: np.ndarray) -> Samples:
            return self.samples(self._variant(version), [self.pictures[row] for row in rows])

        return Detection(self.design, load)

    def fit(self, ks: Sequence[int]) -> list[Record]:
        """A detector of the pooled attacks for each k."""
        tap, versions = self.tap, list(self.design.needs())
        records = self.detection().records([min(k, tap.size) if tap else 0 for k in ks])
        for record in records:
            if not self.readable.takes_pictures:
                record.notes.append(f"No harmless changes or copies were made: {_NOT_PICTURES}.")
            if f"{OURS}_scores" in record.arrays:
                columns = (record.arrays[n].tolist() for n in ("sources", "versions", "svm_scores"))
                record.tables["scores"] = [
                    ScoreRow(
                        image=self.sources[row].name,
                        kind=versions[version].kind.name.lower(),
                        change=versions[version].name,
                        score=score,
                    )
                    for row, version, score in zip(*columns, strict=True)
                ]
            if tap and "selected_bits" in record.arrays:
                record.absorb(located_bits(record.arrays["selected_bits"], tap.layout))
        return records


def _task(analysis: Analysis) -> DetectionTask:
    """Refuses an epsilon below one grey level, layers that are not there, and too few images."""
    subject, options = analysis.subject, analysis.options
    levels, readable, tap = grey_levels(max(options.epsilons)), Readable.of(subject), None
    if readable.gates and options.features == "selected":
        tap = subject.deepest(subject.choose_taps(options.layers))
    fitting = DetectionOptions(
        features=options.features,
        negatives=options.negatives,
        false_positive_rate=options.rate_for(options.features),
        seed=options.seed,
    )
    attacks = {f"fgsm {levels}/255": Variant(FGSM(levels / 255))}
    return DetectionTask(analysis.pipeline, readable, tap, analysis.sources, attacks, fitting)


def check(analysis: Analysis) -> None:
    """Refuses options that do not fit."""
    _task(analysis)


def measure(analysis: Analysis) -> Record:
    """The metrics of ``bitexp detect`` for FGSM at the largest epsilon, at the deepest layer."""
    task = _task(analysis)
    analysis.subject.require_gradients()
    # A store in memory keeps no attacked image, so an image's variants are all made at once.
    variants_of: dict[AnyPicture, list[Variant]] = defaultdict(list)
    for _, variant, pictures in task.needs():
        for picture in pictures:
            variants_of[picture].append(variant)
    for variants in dict.fromkeys(map(tuple, variants_of.values())):
        pictures = [picture for picture, own in variants_of.items() if tuple(own) == variants]
        analysis.pipeline.fill(pictures, variants=variants or [CLEAN], wanted=task.quantities)
    (record,) = task.fit([analysis.options.k])
    skipped = "" if "latent_auroc" in record.metrics else " skipped"
    record.notes = [f"detection{skipped}: {note}" for note in record.notes]
    if task.tap:
        record.tags["bitexp.detection_layer"] = task.tap.name
    # In a record of several measures, that table and that shape are the partition's.
    record.tables.pop("selected_bits", None)
    record.arrays.pop("layer_shape", None)
    return record
