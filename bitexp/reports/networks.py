"""A dropout sweep's networks, arranged along whichever training setting was swept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitexp.records import Record
from bitexp.reports.statistics import Estimate, difference, holm
from bitexp.reports.tables import split_by, varying

SETTINGS = {"rate": "dropout rate", "width": "hidden nodes", "weight_decay": "weight decay"}


def values_of(trials: Sequence[Record], *metrics: str) -> np.ndarray:
    """``[network, metric]``. Networks that did not converge count only for the control."""
    is_control = metrics[0].startswith("control_")
    rows = [
        [network.metrics[name] for name in metrics]
        for trial in trials
        for network in trial.children
        if (is_control or network.metrics["converged"])
        and all(m in network.metrics for m in metrics)
    ]
    return np.array(rows).reshape(-1, len(metrics))


def sample(trial: Record, metric: str) -> np.ndarray:
    return values_of([trial], metric)[:, 0]


def against_first(series: list[Record], metric: str) -> list[tuple[Estimate, float] | None]:
    """Each trial's difference from the first, with its Holm-corrected p."""
    estimates = [difference(sample(t, metric), sample(series[0], metric)) for t in series[1:]]
    corrected = iter(holm([e.p for e in estimates if e and e.p is not None]))
    return [None, *((e, next(corrected)) if e else None for e in estimates)]


@dataclass(frozen=True)
class Layout:
    """``axis`` is the first swept setting; each series holds the other settings fixed."""

    trials: list[Record]
    axis: str
    series: dict[str, list[Record]]

    @classmethod
    def of(cls, trials: list[Record], axis: str | None = None) -> "Layout":
        swept = varying(trials, SETTINGS)
        axis = axis or next(iter(swept), "rate")
        return cls(trials, axis, split_by(trials, [name for name in swept if name != axis]))

    @property
    def baseline(self) -> list[Record]:
        """The series in which every other setting has its first value."""
        return next(iter(self.series.values()))

    def has(self, metric: str) -> bool:
        return bool(len(values_of(self.trials, metric)))
