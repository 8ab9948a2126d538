"""What each trial gains over the first under FGSM, and whether the strong attack agrees."""

from collections.abc import Iterator
from typing import NamedTuple

from bitexp.records import NOT_ENOUGH_DATA, Record
from bitexp.reports.networks import only_learnt, sample
from bitexp.reports.statistics import Estimate, difference
from bitexp.reports.tables import interval

CHANGES = ("robustness", "strong_robustness", "accuracy", "smearing")
HOLDS, PARTLY_HOLDS, DOES_NOT_HOLD = "holds", "under half holds", "does not hold"


class Gain(NamedTuple):
    """A trial minus the first, in each of ``CHANGES`` that could be estimated."""

    trial: Record
    changes: dict[str, Estimate]

    @property
    def verdict(self) -> str:
        """What becomes of FGSM's gain under the strong attack. A gain's interval excludes zero."""
        fgsm, strong = self.changes.get("robustness"), self.changes.get("strong_robustness")
        if fgsm is None:
            return NOT_ENOUGH_DATA
        if fgsm.low <= 0:
            return "no gain"
        # The strong attack can leave every network at exactly zero, which gives no estimate.
        if strong is None or strong.low <= 0:
            return DOES_NOT_HOLD
        return HOLDS if strong.value >= fgsm.value / 2 else PARTLY_HOLDS

    def warning(self, prefix: str) -> str | None:
        """A sentence, if FGSM flatters the trial."""
        if self.verdict not in (PARTLY_HOLDS, DOES_NOT_HOLD):
            return None
        fgsm, strong = self.changes["robustness"], self.changes.get("strong_robustness")
        return (
            f"{'In the control, the' if prefix else 'The'} gain under FGSM, "
            f"{interval(*fgsm[:3])}, {'mostly ' * (self.verdict == PARTLY_HOLDS)}does not hold "
            f"under the strong attack: {interval(*strong[:3]) if strong else 'none'}."
        )


def gains(trials: list[Record], prefix: str = "") -> Iterator[Gain]:
    """For each trial after the first, on networks that have learnt."""
    first, *others = only_learnt(trials, prefix)
    for trial, learnt in zip(trials[1:], others, strict=True):
        changes = {
            name: difference(sample(learnt, prefix + name), sample(first, prefix + name))
            for name in CHANGES
        }
        yield Gain(trial, {name: change for name, change in changes.items() if change})
