"""Whether FGSM's images can be told from clean ones by their bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitexp.analysis.detection import Detection, DetectionOptions
from bitexp.analysis.tracing_back import located_bits
from bitexp.analysis.views import Samples, Twins
from bitexp.attacks.base import grey_levels
from bitexp.attacks.linf import FGSM
from bitexp.data.labelled import AnyPicture, Source, in_eight_bits
from bitexp.errors import NotApplicableError
from bitexp.measures.analysis import Analysis
from bitexp.models.layers import Site, Tap
from bitexp.models.subject import Subject
from bitexp.pipeline.steps import VERDICT, Pipeline
from bitexp.pipeline.variants import CLEAN, Variant
from bitexp.records import Record, ScoreRow


def latent_for_detection(subject: Subject) -> Site:
    """Where the embedding is read. A model that has none, or gives no logits, is refused."""
    subject.require_logits()
    if subject.latent is None:
        raise NotApplicableError("the model has no hidden layer to read an embedding from")
    return subject.latent


@dataclass(frozen=True)
class DetectionLayer:
    """Source images as one layer of a model sees them. What it reads must have been filled."""

    pipeline: Pipeline
    tap: Tap
    latent: Site
    sources: list[Source]
    options: DetectionOptions

    @property
    def pictures(self) -> list[AnyPicture]:
        """The clean images, 8-bit as their twins are, or rounding would give those away."""
        return [in_eight_bits(source.picture) for source in self.sources]

    def detection(self) -> Detection:
        """The clean side of every pair."""
        clean = self.pipeline.view(self.pictures, self.tap, self.latent)
        labels = np.array([source.label for source in self.sources])
        is_test = np.array([source.is_test for source in self.sources])
        return Detection(clean, labels, is_test, self.options)

    def twins(self, variants: Sequence[Variant]) -> list[Twins]:
        """The attacked side, for each variant."""
        return [self.pipeline.twins(self.pictures, self.tap, self.latent, v) for v in variants]

    def fit(self, variants: Sequence[Variant], ks: Sequence[int]) -> list[Record]:
        """A detector of the pooled variants for each k."""
        sizes = [min(k, self.tap.size) for k in ks]
        records = self.detection().records(self.twins(variants), sizes)
        for record in (each for each in records if "svm_scores" in each.arrays):
            columns = (record.arrays[name].tolist() for name in ("sources", "kinds", "svm_scores"))
            record.tables["scores"] = [
                ScoreRow(image=self.sources[row].name, kind=Samples.KINDS[kind], score=score)
                for row, kind, score in zip(*columns, strict=True)
            ]
            record.absorb(located_bits(record.arrays["selected_bits"], self.tap.layout))
        return records


def _attack(analysis: Analysis) -> FGSM:
    return FGSM(grey_levels(max(analysis.options.epsilons)) / 255)


def check(analysis: Analysis) -> None:
    """Refuses an epsilon below one grey level, and layers that are not there."""
    _attack(analysis)
    analysis.subject.choose_taps(analysis.options.layers)


def measure(analysis: Analysis) -> Record:
    """The metrics of ``bitexp detect`` for FGSM at the largest epsilon, at the deepest layer."""
    subject, options = analysis.subject, analysis.options
    tap, latent = (
        subject.deepest(subject.choose_taps(options.layers)),
        latent_for_detection(subject),
    )
    subject.require_gradients()
    layer = DetectionLayer(
        analysis.pipeline, tap, latent, analysis.sources, DetectionOptions(seed=options.seed)
    )
    variant = Variant(_attack(analysis))
    variants = [CLEAN, *variant.with_noise_twin()]
    analysis.pipeline.fill(layer.pictures, variants=variants, wanted=[tap, latent, VERDICT])
    (record,) = layer.fit([variant], [options.k])
    record.notes = [f"detection skipped: {note}" for note in record.notes]
    record.tags["bitexp.detection_layer"] = tap.name
    # In a record of several measures, that table and that shape are the partition's.
    record.tables.pop("selected_bits", None)
    record.arrays.pop("layer_shape", None)
    return record
