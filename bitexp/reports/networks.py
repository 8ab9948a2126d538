"""A dropout sweep's networks, arranged along whichever training setting was swept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitexp.models.stack.convergence import CONTROL, counted, has_learnt
from bitexp.records import Record
from bitexp.reports.statistics import Estimate, difference, holm
from bitexp.reports.tables import split_by, varying

SETTINGS = {"rate": "dropout rate", "width": "hidden nodes", "weight_decay": "weight decay"}


def values_of(trials: Sequence[Record], *metrics: str) -> np.ndarray:
    """``[network, metric]``, of the networks that count and have all of the metrics."""
    prefix = CONTROL if metrics[0].startswith(CONTROL) else ""
    networks = [network for trial in trials for network in trial.children]
    rows = [
        [network.metrics[name] for name in metrics]
        for network in counted(networks, prefix)
        if all(name in network.metrics for name in metrics)
    ]
    return np.array(rows).reshape(-1, len(metrics))


def only_learnt(trials: Sequence[Record], prefix: str) -> list[Record]:
    """The trials without their networks that have not learnt."""
    return [
        replace(trial, children=[n for n in trial.children if has_learnt(n, prefix)])
        for trial in trials
    ]


def sample(trial: Record, metric: str) -> np.ndarray:
    """One metric of a trial's networks."""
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
        """Arranges trials along ``axis``, by default the first setting that varies."""
        swept = varying(trials, SETTINGS)
        axis = axis or next(iter(swept), "rate")
        return cls(trials, axis, split_by(trials, [name for name in swept if name != axis]))

    @property
    def baseline(self) -> list[Record]:
        """The series in which every other setting has its first value."""
        return next(iter(self.series.values()))

    def has(self, metric: str) -> bool:
        """Whether any network that counts has the metric."""
        return bool(len(values_of(self.trials, metric)))
