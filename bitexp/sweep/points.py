"""Which points a sweep visits: all of a grid at once, or a search's one at a time."""

import math
from collections.abc import Callable
from itertools import product

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Experiment
from bitexp.records import Point
from bitexp.settings.base import MOST_TRIALS, SweepSettings
from bitexp.settings.values import Span
from bitexp.sweep.study import study_directions

_RANDOM_TRIALS = 5
_PROPOSALS_FOR_A_TRIAL = 10


def grid(experiment: Experiment) -> list[Point]:
    """Every distinct combination of the axes' values."""
    axes = experiment.axes
    if (count := math.prod(len(axis.values) for axis in axes.values())) > MOST_TRIALS:
        raise InputError(f"the grid has {count:,} points; the limit is {MOST_TRIALS:,}")
    combinations = product(*(axis.values for axis in axes.values()))
    points = (experiment.canonical(dict(zip(axes, values, strict=True))) for values in combinations)
    return list({tuple(point.items()): point for point in points}.values())


def search(
    experiment: Experiment, settings: SweepSettings, score: Callable[[Point], list[float] | None]
) -> None:
    """Scores ``settings.trials`` distinct points, or fewer if TPE finds no more.

    The search always starts afresh from its seed. Finished points cost nothing to score again, so
    that both resumes it and retries its failures.
    """
    sampler = optuna.samplers.TPESampler(seed=settings.seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(
        sampler=sampler, directions=study_directions(settings.all_objectives)
    )
    space = {name: _distribution(axis) for name, axis in experiment.axes.items()}
    values: dict[tuple, list[float] | None] = {}
    for _ in range(settings.trials * _PROPOSALS_FOR_A_TRIAL):
        trial = study.ask(space)
        point = experiment.canonical({name: trial.params[name] for name in space})
        if (identity := tuple(point.items())) not in values:
            values[identity] = score(point)
        value = values[identity]
        study.tell(trial, value, state=TrialState.PRUNED if value is None else TrialState.COMPLETE)
        if len(values) == settings.trials:
            return


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis.values, Span):
        return CategoricalDistribution(axis.values)
    low, high = axis.values
    kind = IntDistribution if isinstance(low, int) else FloatDistribution
    return kind(low, high, log=axis.log and low > 0)
