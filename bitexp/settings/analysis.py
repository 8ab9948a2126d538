"""Options for analysing a user's model: the evaluator's config and the callback's keywords."""

from typing import Annotated, Any, Literal

from pydantic import Field

from bitexp.settings.base import Settings
from bitexp.settings.comparisons import Groups
from bitexp.settings.values import Count, Epsilons, Names, Number, Numbers, Text

Measure = Literal["robustness", "fiedler", "detection", "smearing", "h_c"]


class AnalysisOptions(Settings):
    measures: Names[Measure] = ("robustness", "fiedler", "detection", "smearing", "h_c")
    """Which of robustness, fiedler, detection, smearing and h_c to compute."""
    input_shape: Numbers[Count] | None = None
    """The shape of one image, if rows are flattened. Default: the logged signature's."""
    pixel_range: Annotated[Numbers[Number], Field(min_length=2, max_length=2)] = (0.0, 1.0)
    """The lowest and highest input that the model takes. Epsilons are shares of this range."""
    class_names: Names[Any] | None = None
    """The labels in the order of the model's outputs. Needed for labels that are not positions."""
    epsilons: Epsilons = tuple(level / 255 for level in (0, 1, 2, 4, 8))
    """Budgets of the FGSM and PGD curves. Detection uses the largest."""
    groups: Groups = None
    """Labels to partition, as in "3+8,1". Default: the mean over seeded class pairs."""
    class_pairs: Count = 10
    """How many class pairs to average without groups."""
    layers: Names[Text] = ("all",)
    """Layers to partition. Detection uses the last of them."""
    k: Count = 1000
    """Bits to select, or all of a layer that has fewer."""
    relay_layer: Text | None = None
    """The layer or module for smearing. Default: the last hidden layer."""
    units: Annotated[Count, Field(ge=2, le=1024)] = 20
    """How many of its most class-informative units to use."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the split and every other draw."""
