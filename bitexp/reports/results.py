"""A sweep's trials as one table."""

from typing import Any

from bitexp.errors import printable
from bitexp.records import Record, Table
from bitexp.reports.front import front_of
from bitexp.settings.objectives import objectives_of


def results_table(sweep: Record) -> Table:
    """A row for each trial: its parameters, metrics, side, notes and run id."""
    return [
        {
            **{name: _writable(value) for name, value in trial.params.items()},
            **{name: value for name, value in trial.metrics.items() if name not in trial.params},
            "side": trial.tags["bitexp.side"],
            **place,
            "notes": printable(" ".join(trial.notes)),
            "run_id": trial.run_id,
        }
        for trial, place in zip(sweep.children, places_on_front(sweep), strict=True)
    ]


def places_on_front(sweep: Record) -> Table:
    """For each trial, whether its point is on the Pareto front; nothing for a single objective."""
    if len(objectives_of(sweep.params)) == 1:
        return [{} for _ in sweep.children]
    points = [trial.params for trial in front_of(sweep)[1]]
    return [{"on_front": trial.params in points} for trial in sweep.children]


def _writable(value: Any) -> Any:
    return printable(value) if isinstance(value, str) else value
