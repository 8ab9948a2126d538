"""What a sweep optimises: one metric or several, each with its direction."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from bitexp.settings.names import split_names

Direction = Literal["max", "min"]


class Objective(NamedTuple):
    """A trial metric, and whether a high or a low value of it is better."""

    metric: str
    direction: str

    @property
    def sign(self) -> int:
        """The factor that makes a better value the larger one."""
        return 1 if self.direction == "max" else -1

    def __str__(self) -> str:
        return f"{'highest' if self.direction == 'max' else 'lowest'} {self.metric}"


def usual_direction(metric: str) -> Direction:
    """The direction of a metric in ``objectives``, unless ``directions`` says otherwise."""
    name = metric.removeprefix("control_")
    is_cost = name.startswith("smearing") or name.endswith("_flagged")
    return "min" if is_cost or name in ("h_c", "k", "separating_k", "epochs") else "max"


def objectives_of(typed: Mapping[str, str]) -> list[Objective]:
    """The objectives among a sweep's settings, as they are typed and logged."""
    if "objectives" not in typed:
        return [Objective(typed["objective"], typed["direction"])]
    return list(map(Objective, split_names(typed["objectives"]), split_names(typed["directions"])))
