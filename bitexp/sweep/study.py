"""A sweep's Optuna study. Only finished trials enter it, so an interruption leaves none open."""

import os
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from bitexp.errors import InputError, one_line
from bitexp.experiments.base import Axis
from bitexp.records import FAILURE_TAG, Point, Record
from bitexp.settings.objectives import Objective

STORAGE_VARIABLE = "BITEXP_OPTUNA_STORAGE"
_DIRECTIONS = {"max": StudyDirection.MAXIMIZE, "min": StudyDirection.MINIMIZE}


def study_directions(objectives: Sequence[Objective]) -> list[StudyDirection]:
    """The objectives' directions as Optuna takes them."""
    return [_DIRECTIONS[objective.direction] for objective in objectives]


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna logs only errors for a while."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class _JournalLock:
    """Unlike Optuna's own lock it dies with its process, and removes a half-written line."""

    def __init__(self, journal: Path) -> None:
        self.journal, self.lock = journal, FileLock(f"{journal}.flock")

    def acquire(self) -> bool:
        self.lock.acquire()
        with self.journal.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self.lock.release()


def open_storage(state: Path) -> tuple[BaseStorage, str]:
    """The storage, and how to name it in a shell command without showing a password."""
    if url := os.environ.get(STORAGE_VARIABLE):
        try:
            with FileLock(state / "store.lock"):
                return RDBStorage(url), f'"${STORAGE_VARIABLE}"'
        except Exception as error:
            raise InputError(f"cannot open {STORAGE_VARIABLE}: {one_line(error)}") from None
    journal = state / "studies.journal"
    lock: Any = _JournalLock(journal)
    return JournalStorage(JournalFileBackend(str(journal), lock)), shlex.quote(str(journal))


class Ledger:
    """Adds each trial to the study once."""

    def __init__(
        self,
        storage: BaseStorage,
        name: str,
        axes: Mapping[str, Axis],
        objectives: Sequence[Objective],
    ) -> None:
        directions = study_directions(objectives)
        self.study = optuna.create_study(
            storage=storage, study_name=name, directions=directions, load_if_exists=True
        )
        self.axes, self.metrics = axes, [objective.metric for objective in objectives]
        self.study.set_user_attr("objective", ",".join(self.metrics))
        if len(objectives) > 1:
            with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                self.study.set_metric_names(self.metrics)
        trials = self.study.get_trials(deepcopy=False)
        self._count = len(trials)
        self._finished = {t.user_attrs.get("key"): t for t in trials if t.state != TrialState.FAIL}

    def enter(self, point: Point, record: Record, is_live: Callable[[str], bool]) -> int:
        """The trial's number. It is entered anew only if the run that it pointed at is gone."""
        known = self._finished.get(record.key)
        if known and (
            known.user_attrs["run_id"] == record.run_id or is_live(known.user_attrs["run_id"])
        ):
            return known.number
        values, state = None, TrialState.PRUNED
        attributes = {"key": record.key, "run_id": record.run_id, "notes": record.notes}
        if FAILURE_TAG in record.tags:
            state, attributes["error"] = TrialState.FAIL, record.tags[FAILURE_TAG]
        elif all(metric in record.metrics for metric in self.metrics):
            values, state = [record.metrics[metric] for metric in self.metrics], TrialState.COMPLETE
        self._finished[record.key] = self._add(point, state, values, attributes)
        return self._finished[record.key].number

    def fail(self, point: Point, reason: str) -> None:
        """Enters a trial that could not be scored."""
        self._add(point, TrialState.FAIL, None, {"error": reason})

    def _add(
        self, point: Point, state: TrialState, values: list[float] | None, attributes: dict
    ) -> FrozenTrial:
        params, distributions = {}, {}
        for name, each in point.items():
            params[name], distributions[name] = self._encoded(name, each)
        texts = {name: each for name, each in point.items() if isinstance(each, str)}
        trial = create_trial(
            state=state,
            values=values,
            params=params,
            distributions=distributions,
            user_attrs=texts | attributes,
        )
        self.study.add_trial(trial)
        trial.number, self._count = self._count, self._count + 1
        return trial

    def _encoded(self, name: str, value: Any) -> tuple[Any, BaseDistribution]:
        """A study's categories can never change, so open-ended text is numbered as it is met."""
        axis = self.axes[name]
        if axis.choices:
            return value, CategoricalDistribution(axis.choices)
        if isinstance(value, str):
            met = self.study.user_attrs.get(name, [])
            if any(each not in met for each in axis.values):
                met = list(dict.fromkeys([*met, *axis.values]))
                self.study.set_user_attr(name, met)
            return met.index(value), IntDistribution(0, len(met) - 1)
        kind = IntDistribution if isinstance(value, int) else FloatDistribution
        return value, kind(min(value, *axis.values), max(value, *axis.values))
