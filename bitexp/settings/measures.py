"""The measures of one model, each registered once with its options and its metrics."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bitexp.errors import unknown
from bitexp.settings.attacks import ATTACKS, POOLED, SUPPLIED, AttackSettings
from bitexp.settings.base import Seed
from bitexp.settings.comparisons import Groups
from bitexp.settings.detectors import DetectorSettings, Features
from bitexp.settings.preprocessing import InputOptions
from bitexp.settings.values import Count, Epsilons, Names, Number, Numbers, Text, Whole

Laplacian = Literal["normalised", "unnormalised"]
Units = Annotated[Count, Field(ge=2, le=1024)]
PixelRange = Annotated[Numbers[Number], Field(min_length=2, max_length=2)]


@dataclass(frozen=True)
class MeasureKind:
    """A measure. Its code is named, not imported, so that listing measures loads nothing heavy.

    ``module`` has ``measure(analysis)``, and ``check(analysis)`` if some options can be wrong.
    ``options`` are those that decide its result. ``metrics`` are its main ones, apart from those
    named after an attack. ``section`` makes its part of a report if the first of them is there, or
    decides for itself if there are none.
    """

    module: str
    options: tuple[str, ...]
    metrics: tuple[str, ...]
    section: str | None = None


MEASURES = {
    "accuracy": MeasureKind("bitexp.measures.accuracy", (), ("accuracy",)),
    "robustness": MeasureKind(
        "bitexp.measures.robustness",
        ("epsilons", "attack_parts"),
        (),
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
        ("epsilons", "layers", "k", "features", "negatives", "threshold", "false_positive_rate"),
        ("latent_auroc", "svm_auroc", "svm_caught", "noise_flagged"),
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


def robustness_metric(attack: str) -> str:
    """The name of the mean accuracy under an attack. FGSM's is the dropout paper's robustness."""
    return "robustness" if attack == "fgsm" else f"{attack}_robustness"


class MeasureOptions(AttackSettings, DetectorSettings):
    """What to measure on a model, and how."""

    measures: MeasureNames = tuple(MEASURES)
    """Which of accuracy, robustness, fiedler, detection, smearing and h_c to compute."""
    class_names: Names[Any] | None = None
    """The labels in the order of the model's outputs, if they cannot be matched otherwise."""
    epsilons: Epsilons = tuple(level / 255 for level in (0, 1, 2, 4, 8))
    """Budgets of the robustness curves. Detection uses FGSM at the largest."""
    groups: Groups = None
    """Classes to partition: + joins classes, commas separate groups, ; separates comparisons."""
    class_pairs: Count | None = 10
    """Without groups, average over this many seeded pairs; if unset, every class is a group."""
    layers: Names[Text] = ("all",)
    """Layers to partition. Detection uses the deepest of them."""
    k: Count = 1000
    """Bits to select, or all of a layer that has fewer."""
    features: Features = "selected"
    """What detection reads: the paper's selected bits, or their stability, which does better."""
    laplacian: Laplacian = "normalised"
    """The paper's is unnormalised, which fails beyond two groups."""
    relay_layer: Text | None = None
    """The layer or module for smearing. Default: the last hidden layer."""
    units: Units = 20
    """How many of its most class-informative units to use."""
    seed: Seed = 0
    """Decides the split and every other draw."""

    @model_validator(mode="after")
    def _attacks_can_be_measured(self) -> Self:
        for name in self.attack_names:
            if name in (SUPPLIED, POOLED):
                raise ValueError(f"attacks: {name} is for detect; name any of {', '.join(ATTACKS)}")
        if "detection" in self.measures and "attack_success" in self.metrics_of("robustness"):
            raise ValueError("attacks: detection logs attack_success too; rename the function")
        return self

    @property
    def attack_parts(self) -> dict[str, Any]:
        """What decides each attack besides its epsilon, for a key."""
        return {name: self.attack(name, 0).parts() for name in self.attack_names}

    def metrics_of(self, measure: str) -> list[str]:
        """A measure's main metrics with these options."""
        if measure != "robustness":
            return list(MEASURES[measure].metrics)
        metrics = []
        for name in self.attack_names:
            if self.kind_of(name).has_epsilon:
                metrics.append(robustness_metric(name))
            else:
                metrics += [f"{name}_median_l2", f"{name}_success"]
        return metrics + ["zero_gradient"] * ("fgsm" in self.attack_names)


_Row = Annotated[Whole, Field(ge=0)]


def _rows(value: Any) -> Any:
    items = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(items, list | tuple) and all(isinstance(item, bool) for item in items):
        return [row for row, is_test in enumerate(items) if is_test]
    return value


class AnalysisOptions(MeasureOptions, InputOptions):
    """The options of ``analyse_model``, of the evaluator and of the callback."""

    input_shape: Numbers[Count] | None = None
    """The shape of one image, if rows are flattened. Default: the logged signature's."""
    pixel_range: PixelRange = (0.0, 1.0)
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
