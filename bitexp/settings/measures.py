"""The measures of one model, each registered once with its options and its metrics."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bitexp.errors import unknown
from bitexp.settings.base import Seed, Settings
from bitexp.settings.comparisons import Groups
from bitexp.settings.preprocessing import Normalisation
from bitexp.settings.values import Count, Epsilons, Names, Number, Numbers, Text, Whole

Laplacian = Literal["normalised", "unnormalised"]


@dataclass(frozen=True)
class MeasureKind:
    """A measure. Its code is named, not imported, so that listing measures loads nothing heavy.

    ``module`` has ``measure(analysis)``, and ``check(analysis)`` if some options can be wrong.
    ``options`` are those that decide its result. ``metrics`` are its main ones, the first of which
    stands for it. ``section`` makes its part of a report.
    """

    module: str
    options: tuple[str, ...]
    metrics: tuple[str, ...]
    section: str | None = None


MEASURES = {
    "accuracy": MeasureKind("bitexp.measures.accuracy", (), ("accuracy",)),
    "robustness": MeasureKind(
        "bitexp.measures.robustness",
        ("epsilons",),
        ("robustness", "pgd_robustness", "zero_gradient"),
        "bitexp.reports.analysis:robustness_section",
    ),
    "fiedler": MeasureKind(
        "bitexp.measures.separation",
        ("groups", "class_pairs", "layers", "k", "laplacian"),
        ("fiedler_accuracy", "probe_accuracy", "fiedler_chance_accuracy"),
        "bitexp.reports.analysis:separation_section",
    ),
    "detection": MeasureKind(
        "bitexp.measures.detection",
        ("epsilons", "layers", "k"),
        ("svm_auroc", "latent_auroc", "noise_flagged"),
        "bitexp.reports.analysis:detection_section",
    ),
    "smearing": MeasureKind(
        "bitexp.measures.smearing",
        ("relay_layer", "units"),
        ("smearing", "smearing_shuffled"),
        "bitexp.reports.analysis:smearing_section",
    ),
    "h_c": MeasureKind(
        "bitexp.measures.hessian", (), ("h_c",), "bitexp.reports.analysis:hessian_section"
    ),
}


def _known(name: str) -> str:
    if name not in MEASURES:
        raise unknown("measure", name, MEASURES)
    return name


MeasureNames = Names[Annotated[str, AfterValidator(_known)]]


class MeasureOptions(Settings):
    """What to measure on a model, and how."""

    measures: MeasureNames = tuple(MEASURES)
    """Which of accuracy, robustness, fiedler, detection, smearing and h_c to compute."""
    class_names: Names[Any] | None = None
    """The labels in the order of the model's outputs, if they cannot be matched otherwise."""
    epsilons: Epsilons = tuple(level / 255 for level in (0, 1, 2, 4, 8))
    """Budgets of the FGSM and PGD curves. Detection uses the largest."""
    groups: Groups = None
    """Classes to partition: + joins classes, commas separate groups, ; separates comparisons."""
    class_pairs: Count | None = 10
    """Without groups, average over this many seeded pairs; if unset, every class is a group."""
    layers: Names[Text] = ("all",)
    """Layers to partition. Detection uses the deepest of them."""
    k: Count = 1000
    """Bits to select, or all of a layer that has fewer."""
    laplacian: Laplacian = "normalised"
    """The paper's is unnormalised, which fails beyond two groups."""
    relay_layer: Text | None = None
    """The layer or module for smearing. Default: the last hidden layer."""
    units: Annotated[Count, Field(ge=2, le=1024)] = 20
    """How many of its most class-informative units to use."""
    seed: Seed = 0
    """Decides the split and every other draw."""


_Row = Annotated[Whole, Field(ge=0)]


def _rows(value: Any) -> Any:
    items = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(items, list | tuple) and all(isinstance(item, bool) for item in items):
        return [row for row, is_test in enumerate(items) if is_test]
    return value


class AnalysisOptions(MeasureOptions, Normalisation):
    """The options of ``analyse_model``, of the evaluator and of the callback."""

    input_shape: Numbers[Count] | None = None
    """The shape of one image, if rows are flattened. Default: the logged signature's."""
    pixel_range: Annotated[Numbers[Number], Field(min_length=2, max_length=2)] = (0.0, 1.0)
    """The lowest and highest input that the model takes. Epsilons are shares of this range."""
    test_rows: Annotated[Numbers[_Row], BeforeValidator(_rows)] | None = None
    """The test side's rows, or their mask. Default: the data's split, or a fifth of each class."""
    images_per_class: Count | None = None
    """Use only the first so many images of a class, on each side."""

    @model_validator(mode="after")
    def _one_scaling(self) -> Self:
        low, high = self.pixel_range
        if low >= high:
            raise ValueError("pixel_range goes from low to high")
        if (self.mean or self.std) and (low, high) != (0, 1):
            raise ValueError("give pixel_range, or mean and std, but not both")
        if self.test_rows and self.images_per_class:
            raise ValueError("test_rows counts all rows, so it cannot go with images_per_class")
        return self
