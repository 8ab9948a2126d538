"""What the driver needs of an experiment, and of the jobs that it hands out."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from bitexp.records import Point, Record
from bitexp.settings.base import SweepSettings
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
    """Jobs that can run in any order once the earlier stages are done."""

    title: str
    unit: str
    jobs: Sequence[Job]
    disk_bytes: int = 0

    @property
    def units(self) -> int:
        return sum(job.units for job in self.jobs)


@dataclass(frozen=True)
class Axis:
    """A trial parameter: its values or ``Span``, and the setting that they come from."""

    setting: str
    values: tuple[Any, ...]
    log: bool = False
    choices: tuple[str, ...] = ()


class Experiment(ABC):
    """The constructor checks every input, so that bad input fails before any long work.

    While ``validating``, points are scored on a held-out part of the training side.
    """

    kind: ClassVar[str]

    def __init__(self, settings: SweepSettings, store: Store) -> None:
        self.store, self.validating = store, settings.sampler != "grid"
        self.reading = uuid.uuid4().hex
        self.axes: dict[str, Axis] = {}
        self.digests: dict[str, str] = {}
        self.metrics: list[str] = []
        self.notes: list[str] = []
        self.title = ""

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
        return self.key(point) in self.store

    def record(self, point: Point) -> Record:
        return self.store.get_record(self.key(point))

    def summary(self, trials: list[Record]) -> Record:
        """Whatever the sweep's report needs that no single trial holds."""
        return Record()

    def trial_name(self, point: Point) -> str:
        return " ".join(f"{name}={show(value)}" for name, value in point.items())
