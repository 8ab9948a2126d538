"""Settings in; an Optuna study and an MLflow run tree out."""

import errno
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

import optuna
from filelock import FileLock, Timeout

from bitexp.analysis.pareto import pareto_front
from bitexp.autologging import NO_AUTOLOGGING
from bitexp.devices import choose_device
from bitexp.errors import SweepError, listing, one_line, unknown
from bitexp.experiments.base import Experiment, Stage
from bitexp.experiments.replicated import Replicated
from bitexp.interruptions import never_swallowed
from bitexp.models.spec import forget_models
from bitexp.progress import progress_bar, say
from bitexp.records import FAILURE_TAG, Point, Record
from bitexp.registry import EXPERIMENTS
from bitexp.reports.figure_files import cached_figures
from bitexp.reports.page import overview_html
from bitexp.reports.publish import add_findings, build_report, write_report, write_trial
from bitexp.settings.base import SweepSettings
from bitexp.store import Store
from bitexp.sweep.executors import Runner, open_runner
from bitexp.sweep.identity import study_name, sweep_record
from bitexp.sweep.points import grid, search
from bitexp.sweep.study import Ledger, open_storage, quiet_optuna
from bitexp.tracking.environment import BRIEF_MLFLOW
from bitexp.tracking.location import Location
from bitexp.tracking.runs import Files
from bitexp.tracking.tracker import Tracker


@dataclass(frozen=True)
class Outcome:
    """A finished sweep.

    ``storage`` names its study's storage for a shell command, and ``overview`` is HTML.
    """

    sweep: Record
    study: optuna.Study
    storage: str
    tracker: Tracker
    overview: str


@BRIEF_MLFLOW
@NO_AUTOLOGGING
@never_swallowed()
def run_sweep(kind: str, settings: SweepSettings) -> Outcome:
    """Checks the inputs, computes what the cache lacks, and logs every trial and the report."""
    if settings.scheduler is None:
        choose_device(settings.device)
    store, location = Store.at(settings.cache), Location.current()
    location.require_writable()
    try:
        with store.in_use():
            return _run(kind, settings, store, location)
    finally:
        forget_models()


def _run(kind: str, settings: SweepSettings, store: Store, location: Location) -> Outcome:
    experiment: Experiment = resolve_name(EXPERIMENTS[kind].experiment).build(settings, store)
    _check_objectives(experiment, settings)
    points = [] if experiment.validating else grid(experiment)
    name, sweep = study_name(experiment, settings), sweep_record(experiment, settings)
    with (
        quiet_optuna(),
        open_runner(store, settings.scheduler, settings.threads) as runner,
        location.explaining_a_full_disk(),
    ):
        has_networks = isinstance(experiment, Replicated)
        tracker = Tracker(kind, name, settings.experiment_name, has_networks=has_networks)
        storage, address = open_storage(location.state)
        with (
            _locked(location.state / f"{name}.lock"),
            tracker.sweep(sweep),
            # Here too, so that the run records the cause in the same words.
            location.explaining_a_full_disk(),
        ):
            ledger = Ledger(storage, name, experiment.axes, settings.all_objectives)
            driver = _Driver(experiment, settings, runner, tracker, ledger)
            driver.run(sweep, points)
    return Outcome(sweep, ledger.study, address, tracker, driver.overview)


def _check_objectives(experiment: Experiment, settings: SweepSettings) -> None:
    """A swept number, such as k, can be traded against a metric too."""
    axes = experiment.axes.items()
    known = [*experiment.metrics, *(n for n, axis in axes if not isinstance(axis.values[0], str))]
    for objective in settings.all_objectives:
        if objective.metric not in known:
            raise unknown("objective", objective.metric, known)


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
        self.tracker, self.ledger, self.objectives = tracker, ledger, settings.all_objectives
        self.failed: list[str] = []
        self.first_error: BaseException | None = None
        self.overview = ""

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
        if all(FAILURE_TAG in trial.tags for trial in sweep.children):
            raise SweepError(f"every network failed: {sweep.children[0].tags[FAILURE_TAG]}")
        if not any(trial.tags["bitexp.side"] == "test" for trial in sweep.children):
            reason = next((f" ({t.name}: {t.notes[0]})" for t in sweep.children if t.notes), "")
            wanted = " and ".join(objective.metric for objective in self.objectives)
            raise SweepError(f"the search has no winner: no trial has {wanted}{reason}")

    def _search(self, sweep: Record) -> list[Record]:
        trials: list[Record] = []

        def score(point: Point) -> list[float] | None:
            self._say(f"Trial {len(trials) + len(self.failed) + 1} of {self.settings.trials}")
            for trial in self._score(self.experiment, [point]):
                trials.append(trial)
                values = [self.experiment.search_value(trial, o.metric) for o in self.objectives]
                if None not in values:
                    return cast(list[float], values)
            return None

        search(self.experiment, self.settings, score)
        return trials + self._test(sweep, pareto_front(trials, self.objectives))

    def _test(self, sweep: Record, front: list[Record]) -> list[Record]:
        """Scores a search's winner, or each point of its front, once on the test data."""
        if not front:
            return []
        which = "winner" if len(self.objectives) == 1 else "Pareto front"
        self._say(f"Scoring the {which} on the test data: {listing(t.name for t in front)}")
        axes = self.experiment.axes
        points = [{name: t.params[name] for name in axes if name in t.params} for t in front]
        tested = self._score(self.experiment.on_test_data(), points, enter=False)
        if tested:
            sweep.metrics |= {f"winner_{name}": value for name, value in tested[0].metrics.items()}
            self.ledger.study.set_user_attr("winner_run_id", tested[0].run_id)
        if len(self.objectives) > 1:
            self.ledger.study.set_user_attr("front_run_ids", [trial.run_id for trial in tested])
        return tested

    def _best(self, trials: list[Record]) -> Record | None:
        """The best by the first objective. A search has chosen it on validation data already."""
        first = self.objectives[0]
        tested = [
            t for t in trials if t.tags["bitexp.side"] == "test" and first.metric in t.metrics
        ]
        ranked = tested if self.experiment.validating else pareto_front(tested, [first])
        return ranked[0] if ranked else None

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
        bar = progress_bar(stage.title, stage.units, stage.unit, quiet=self.settings.quiet)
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
        add_findings(experiment.kind, record)
        figure = partial(write_trial, experiment.kind, record)
        self.tracker.log_trial(record, figure, *self._own_files(record))
        if enter:
            self.tracker.link(record.run_id, self.ledger.enter(point, record, self.tracker.is_live))
        for network in record.children:
            # The weights of a whole sweep need not fit in memory.
            network.arrays = {}
        return record

    def _summarise(self, sweep: Record) -> None:
        objective = self.settings.objective
        sweep.absorb(self.experiment.summary(sweep.children))
        sweep.metrics["trials"] = len(sweep.children)
        if best := self._best(sweep.children):
            sweep.metrics[f"best_{objective}"] = best.metrics[objective]
            sweep.tags["bitexp.best_trial"] = best.run_id
        report = build_report(sweep)
        sweep.absorb(report.summary)
        figures = cached_figures(report, self.experiment.store)
        page, self.overview = partial(write_report, report, figures), overview_html(report, figures)
        self.tracker.log_summary(sweep, page, *self._own_files(best))

    def _own_files(self, trial: Record | None) -> list[Files]:
        writer = EXPERIMENTS[self.experiment.kind].trial_files
        return [partial(resolve_name(writer), self.experiment, trial)] if writer and trial else []

    def _cause(self) -> str:
        return one_line(self.first_error) if self.first_error else "its result left the cache"

    def _say(self, *lines: str) -> None:
        say(*lines, quiet=self.settings.quiet)
