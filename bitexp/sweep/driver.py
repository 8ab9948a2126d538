"""Settings in; an Optuna study and an MLflow run tree out."""

import errno
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import optuna
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from bitexp.devices import choose_device
from bitexp.errors import SweepError, listing, one_line, unknown
from bitexp.experiments.base import Experiment, Stage
from bitexp.models.spec import forget_models
from bitexp.records import Point, Record
from bitexp.registry import EXPERIMENTS
from bitexp.reports.publish import build_report, write_report, write_trial
from bitexp.settings.base import SweepSettings
from bitexp.store import Store
from bitexp.sweep.executors import Runner, open_runner
from bitexp.sweep.identity import study_name, sweep_record
from bitexp.sweep.points import grid, search
from bitexp.sweep.study import Ledger, open_storage, quiet_optuna
from bitexp.tracking.runs import Files
from bitexp.tracking.tracker import Tracker

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit} [{elapsed}<{remaining}]"


@dataclass(frozen=True)
class Outcome:
    """A finished sweep. ``storage`` names its study's storage for a shell command."""

    sweep: Record
    study: optuna.Study
    storage: str
    tracker: Tracker


def run_sweep(kind: str, settings: SweepSettings) -> Outcome:
    """Checks the inputs, computes what the cache lacks, and logs every trial and the report."""
    if settings.scheduler is None:
        choose_device(settings.device)
    try:
        return _run(kind, settings, Store.at(settings.cache))
    finally:
        forget_models()


def _run(kind: str, settings: SweepSettings, store: Store) -> Outcome:
    experiment: Experiment = resolve_name(EXPERIMENTS[kind].experiment).build(settings, store)
    if settings.objective not in experiment.metrics:
        raise unknown("objective", settings.objective, experiment.metrics)
    points = [] if experiment.validating else grid(experiment)
    name, sweep = study_name(experiment, settings), sweep_record(experiment, settings)
    with quiet_optuna(), open_runner(store, settings.scheduler, settings.threads) as runner:
        tracker = Tracker(kind, name, settings.experiment_name)
        storage, address = open_storage(tracker.location.state)
        with _locked(tracker.location.state / f"{name}.lock"), tracker.sweep(sweep):
            ledger = Ledger(storage, name, experiment.axes, settings.objective, settings.direction)
            _Driver(experiment, settings, runner, tracker, ledger).run(sweep, points)
    return Outcome(sweep, ledger.study, address, tracker)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another command that is running this study.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _Driver:
    def __init__(
        self,
        experiment: Experiment,
        settings: SweepSettings,
        runner: Runner,
        tracker: Tracker,
        ledger: Ledger,
    ) -> None:
        self.experiment, self.settings, self.runner = experiment, settings, runner
        self.tracker, self.ledger = tracker, ledger
        self.failed: list[str] = []
        self.first_error: BaseException | None = None

    def run(self, sweep: Record, points: list[Point]) -> None:
        """Scores the points or, without any, searches."""
        self._say(sweep.name, *sweep.notes)
        sweep.children = self._score(self.experiment, points) if points else self._search(sweep)
        if self.failed:
            sweep.notes.append(f"These trials failed and are missing: {listing(self.failed)}.")
        if sweep.children:
            self._summarise(sweep)
        if self.failed:
            raise SweepError(
                f"{len(self.failed)} trials failed ({listing(self.failed)}): {self._cause()}; "
                f"{len(sweep.children)} are logged, and the same command retries the rest"
            ) from self.first_error
        if not any(trial.tags["bitexp.side"] == "test" for trial in sweep.children):
            reason = next((f" ({t.name}: {t.notes[0]})" for t in sweep.children if t.notes), "")
            raise SweepError(
                f"the search has no winner: no trial has {self.settings.objective}{reason}"
            )

    def _search(self, sweep: Record) -> list[Record]:
        trials: list[Record] = []

        def score(point: Point) -> float | None:
            self._say(f"Trial {len(trials) + len(self.failed) + 1} of {self.settings.trials}")
            scored = self._score(self.experiment, [point])
            trials.extend(scored)
            objective = self.settings.objective
            return self.experiment.search_value(scored[0], objective) if scored else None

        search(self.experiment, self.settings, score)
        if best := self._best(trials):
            self._say(f"Scoring the winner on the test data: {best.name}")
            point = {
                name: best.params[name] for name in self.experiment.axes if name in best.params
            }
            for winner in self._score(self.experiment.on_test_data(), [point], enter=False):
                sweep.metrics |= {f"winner_{name}": value for name, value in winner.metrics.items()}
                self.ledger.study.set_user_attr("winner_run_id", winner.run_id)
                trials.append(winner)
        return trials

    def _best(self, trials: list[Record]) -> Record | None:
        objective, sign = self.settings.objective, 1 if self.settings.direction == "max" else -1
        scored = [trial for trial in trials if objective in trial.metrics]
        return max(scored, key=lambda trial: sign * trial.metrics[objective], default=None)

    def _score(
        self, experiment: Experiment, points: list[Point], *, enter: bool = True
    ) -> list[Record]:
        """Runs what the points lack, and logs each as soon as it is done."""
        records: dict[int, Record] = {}
        stages = [stage for stage in experiment.plan(points) if stage.jobs]
        experiment.store.require_space(sum(stage.disk_bytes for stage in stages))
        work = ", ".join(f"{stage.title} {stage.units} {stage.unit}" for stage in stages)
        self._say(f"Trials: {len(points)}. To do: {work or 'nothing, all is in the cache'}")

        def log_finished() -> None:
            for index, point in enumerate(points):
                if index not in records and experiment.is_done(point):
                    records[index] = self._log(experiment, point, enter)

        for stage in stages:
            for _ in self._run(stage):
                if stage.ends_trials:
                    log_finished()
        log_finished()
        for point in (point for index, point in enumerate(points) if index not in records):
            self.failed.append(experiment.trial_name(point))
            self.ledger.fail(point, self._cause())
        return [records[index] for index in sorted(records)]

    def _run(self, stage: Stage) -> Iterator[None]:
        """Yields as each job ends."""
        bar = tqdm(
            total=stage.units,
            desc=stage.title,
            unit=stage.unit,
            bar_format=_BAR,
            disable=self.settings.quiet,
            mininterval=0.5 if sys.stderr.isatty() else 15,
            miniters=0,
            smoothing=0,
        )
        with closing(bar):
            for error in self.runner(stage.jobs, lambda done: bar.update(done - bar.n) and None):
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise SweepError(
                        f"the disk of the cache {self.experiment.store.root} is full; "
                        "make room, and the same command continues"
                    ) from error
                self.first_error = self.first_error or error
                yield

    def _log(self, experiment: Experiment, point: Point, enter: bool) -> Record:
        record = experiment.record(point)
        record.key, record.name = experiment.key(point), experiment.trial_name(point)
        record.params = point | record.params
        # MLflow can filter and plot by metrics, but not by parameters.
        record.metrics |= {name: float(v) for name, v in point.items() if not isinstance(v, str)}
        record.tags["bitexp.side"] = "validation" if experiment.validating else "test"
        figure = partial(write_trial, experiment.kind, record)
        self.tracker.log_trial(record, figure, *self._own_files(record))
        if enter:
            self.tracker.link(record.run_id, self.ledger.enter(point, record, self.tracker.is_live))
        return record

    def _summarise(self, sweep: Record) -> None:
        objective = self.settings.objective
        sweep.absorb(self.experiment.summary(sweep.children))
        sweep.metrics["trials"] = len(sweep.children)
        if best := self._best([t for t in sweep.children if t.tags["bitexp.side"] == "test"]):
            sweep.metrics[f"best_{objective}"] = best.metrics[objective]
            sweep.tags["bitexp.best_trial"] = best.run_id
        report = build_report(sweep)
        sweep.absorb(report.summary)
        self.tracker.log_summary(sweep, partial(write_report, report), *self._own_files(best))

    def _own_files(self, trial: Record | None) -> list[Files]:
        writer = EXPERIMENTS[self.experiment.kind].trial_files
        return [partial(resolve_name(writer), self.experiment, trial)] if writer and trial else []

    def _cause(self) -> str:
        return one_line(self.first_error) if self.first_error else "its result left the cache"

    def _say(self, *lines: str) -> None:
        if not self.settings.quiet:
            print(*lines, sep="\n", file=sys.stderr)
