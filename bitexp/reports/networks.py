"""A sweep's networks, arranged along whichever training setting was swept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitexp.analysis.convergence import CONTROL, counted, has_learnt
from bitexp.records import Record
from bitexp.reports.statistics import Estimate, difference, holm
from bitexp.reports.tables import columns_of, split_by, varying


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
    """``axis`` is one of the ``swept`` settings; each series holds the others fixed."""

    trials: list[Record]
    swept: list[str]
    axis: str
    title: str
    series: dict[str, list[Record]]

    @classmethod
    def of(
        cls, trials: list[Record], axis: str | None = None, titles: Mapping[str, str] | None = None
    ) -> "Layout":
        """Arranges trials along ``axis``, by default the first setting that varies."""
        names = columns_of([trial.params for trial in trials])
        swept = varying(trials, names)
        axis = axis or (swept or names)[0]
        title = (titles or {}).get(axis, axis.replace("_", " "))
        return cls(trials, swept, axis, title, split_by(trials, [n for n in swept if n != axis]))

    @property
    def networks(self) -> list[Record]:
        """Those of all trials."""
        return [network for trial in self.trials for network in trial.children]

    @property
    def prefixes(self) -> list[str]:
        """What the metrics' names start with: nothing, and the control's prefix if there is one."""
        return ["", CONTROL] if self.has(f"{CONTROL}robustness") else [""]

    def values(self, name: str | None = None) -> list:
        """A setting's distinct values in the order given, by default the axis's."""
        return list(dict.fromkeys(trial.params[name or self.axis] for trial in self.trials))

    def position(self, trial: Record, name: str | None = None) -> float:
        """A trial's value of a setting as a number. Text counts by its order."""
        value = trial.params[name or self.axis]
        return self.values(name).index(value) if isinstance(value, str) else value

    @property
    def baseline(self) -> list[Record]:
        """The series in which every other setting has its first value."""
        return next(iter(self.series.values()))

    def has(self, metric: str) -> bool:
        """Whether any network that counts has the metric."""
        return bool(len(values_of(self.trials, metric)))
