"""What the driver needs of an experiment, and of the jobs that it hands out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

from bitexp.records import Point, Record
from bitexp.settings.values import show
from bitexp.store import Store

Progress = Callable[[float], None]


class Job(Protocol):
    """A picklable piece of work. It puts its results in the store, and skips what is there."""

    @property
    def units(self) -> int:
        """Its length on the progress bar."""

    def run(self, store: Store, progress: Progress) -> None:
        """``progress`` takes the units done so far."""


@dataclass(frozen=True)
class Stage:
    """Jobs that can run in any order once the earlier stages are done.

    ``ends_trials`` says that a trial may be done once one of its jobs is.
    """

    title: str
    unit: str
    jobs: Sequence[Job]
    disk_bytes: int = 0
    ends_trials: bool = True

    @property
    def units(self) -> int:
        """Its length on the progress bar."""
        return sum(job.units for job in self.jobs)


@dataclass(frozen=True)
class Axis:
    """A trial parameter: its values or ``Span``, and the setting that they come from."""

    setting: str
    values: tuple[Any, ...]
    log: bool = False
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Experiment(ABC):
    """A sweep's inputs, checked and ready. It does not change once it is built.

    ``digests`` identify the data and the models, and ``metrics`` are the possible objectives.
    If it is ``validating``, points are scored on a held-out part of the training side.
    """

    kind: ClassVar[str]

    store: Store
    title: str
    axes: Mapping[str, Axis]
    digests: Mapping[str, str]
    metrics: Sequence[str]
    notes: Sequence[str] = ()
    validating: bool

    @classmethod
    @abstractmethod
    def build(cls, settings: Any, store: Store) -> Self:
        """Checks every input, so that bad input fails before any long work."""

    def on_test_data(self) -> Self:
        """The same experiment, fitting on the whole training side and scoring on the test side."""
        return replace(self, validating=False)

    def canonical(self, point: Point) -> Point:
        """The point without whatever makes no difference to it."""
        return point

    @abstractmethod
    def key(self, point: Point) -> str:
        """A digest of everything that decides the point's record."""

    @abstractmethod
    def plan(self, points: list[Point]) -> list[Stage]:
        """The jobs that the points still need."""

    def is_done(self, point: Point) -> bool:
        """Whether the point's record can be made from the store."""
        return self.key(point) in self.store

    def record(self, point: Point) -> Record:
        """The record of a point that is done."""
        return self.store.get_record(self.key(point))

    def search_value(self, trial: Record, objective: str) -> float | None:
        """What guides a search. It may rank trials that have no value of the objective."""
        return trial.metrics.get(objective)

    def summary(self, trials: list[Record]) -> Record:
        """Whatever the sweep's report needs that no single trial holds."""
        return Record()

    def trial_name(self, point: Point) -> str:
        """The name of the point's run."""
        return " ".join(f"{name}={show(value)}" for name, value in point.items())
