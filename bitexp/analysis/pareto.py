"""The trials that no other beats on every objective."""

from collections.abc import Sequence

import numpy as np

from bitexp.records import Record
from bitexp.settings.objectives import Objective


def pareto_front(trials: Sequence[Record], objectives: Sequence[Objective]) -> list[Record]:
    """The front among the trials that have every objective, the best by the first one first.

    Of trials with equal values only the earliest is kept, so one objective has one winner.
    """
    scored = [t for t in trials if all(each.metric in t.metrics for each in objectives)]
    merits = np.array([[each.sign * t.metrics[each.metric] for each in objectives] for t in scored])
    front: list[int] = []
    # In this order a trial can be beaten or matched only by one that came before it.
    for row in sorted(range(len(scored)), key=lambda row: tuple(-merits[row])):
        if not (merits[front] >= merits[row]).all(axis=1).any():
            front.append(row)
    return [scored[row] for row in front]
