"""The run tree of one sweep: its own run, a run for each trial, and one for each network."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock
from mlflow.entities import Dataset, DatasetInput, Run
from mlflow.exceptions import MlflowException

from bitexp.data.layout import TEST_FOLDERS
from bitexp.errors import InputError, one_line, printable, redact
from bitexp.records import FAILURE_TAG, FINDING_TAG, Record
from bitexp.tracking import views
from bitexp.tracking.artifacts import write_record
from bitexp.tracking.completeness import contents_tags, has_its_files, has_same_children
from bitexp.tracking.experiments import (
    add_list_view,
    chosen_name,
    open_experiment,
    require_usable_name,
)
from bitexp.tracking.location import Location
from bitexp.tracking.runs import Files, log_values, search, written

_REPORT = "report.html"
_LONGEST_FINDING = 600


class Tracker:
    """A trial's or network's run counts as logged once it has ended, which is written last."""

    def __init__(
        self, kind: str, study: str, experiment_name: str | None, *, has_networks: bool = False
    ) -> None:
        self.location = Location.current()
        require_usable_name(self.location, experiment_name)
        self.client = self.location.create()
        self.tags = {"bitexp.experiment": kind, "bitexp.study": study}
        # Taken out of the environment, so that only the first sweep adopts the launcher's run.
        self.run_id = os.environ.pop("MLFLOW_RUN_ID", "")
        self._known_params: list[str] = []
        if self.run_id:
            self._adopt(experiment_name)
        else:
            self.name = chosen_name(self.client, experiment_name)
        self._experiment = open_experiment(self.client, self.location, self.name)
        self.experiment_id, self.networks_id = self._experiment.experiment_id, ""
        if has_networks:
            networks = open_experiment(self.client, self.location, f"{self.name}-networks")
            self.networks_id = networks.experiment_id

    def _adopt(self, experiment_name: str | None) -> None:
        try:
            run = self.client.get_run(self.run_id)
        except MlflowException:
            raise InputError(
                f"the run {self.run_id} that `mlflow run` made is not in this store; "
                "give MLFLOW_TRACKING_URI as an absolute path"
            ) from None
        self._known_params = list(run.data.params)
        self.name = self.client.get_experiment(run.info.experiment_id).name
        if experiment_name not in (None, self.name):
            raise InputError(
                "under `mlflow run`, choose the experiment with its own --experiment-name"
            )

    @contextmanager
    def sweep(self, record: Record) -> Iterator[None]:
        """Runs a sweep's body. The caller holds the study's lock, so no other is running it."""
        self._close_leftovers()
        add_list_view(self.client, self._experiment)
        tags = self.tags | {"bitexp.level": "sweep"}
        if not self.run_id:
            self.run_id = self.client.create_run(self.experiment_id, tags=tags).info.run_id
        # The UI shows only the start of a name, so the part that is always different goes there.
        record.name = f"{self.tags['bitexp.experiment']} {self.run_id[:4]} {record.name}"
        record.run_id = self.run_id
        try:
            with self.location.with_room_to_fail():
                record.tags |= tags | {"mlflow.runName": record.name}
                log_values(self.client, self.run_id, record, known=self._known_params)
                self.client.log_inputs(self.run_id, [DatasetInput(_dataset(record))])
                yield
        except BaseException as error:
            # The store itself may be what failed; the next run of this study then tidies up.
            with suppress(Exception):
                self._stop(record, error)
            raise
        self.client.set_terminated(self.run_id)
        self.location.flush()

    def _stop(self, sweep: Record, error: BaseException) -> None:
        failed = isinstance(error, Exception)
        self.client.set_terminated(self.run_id, "FAILED" if failed else "KILLED")
        reason = one_line(error) if failed else "interrupted"
        finding = f"Stopped: {reason}."
        if FINDING_TAG in sweep.tags:
            finding = f"Incomplete. {sweep.tags[FINDING_TAG]}"
        tags = {FAILURE_TAG: reason[:5000]} | _described(finding, self._sweep_links(sweep))
        log_values(self.client, self.run_id, Record(tags=tags))
        self._close_leftovers()
        self.location.flush()

    def _close_leftovers(self) -> None:
        experiments = [each for each in (self.experiment_id, self.networks_id) if each]
        query = (
            f"tags.`bitexp.study` = '{self.tags['bitexp.study']}' AND attributes.status = 'RUNNING'"
        )
        for run in list(search(self.client, experiments, query)):
            self.client.set_terminated(run.info.run_id, "KILLED")
            if run.data.tags["bitexp.level"] != "sweep":
                self.client.delete_run(run.info.run_id)

    def _logged(self, experiment_id: str, tag: str, value: str) -> dict[str, Run]:
        """By their keys, the runs that have a tag and were logged to their end."""
        runs = search(self.client, [experiment_id], f"tags.`{tag}` = '{value}'")
        ended = [run for run in runs if run.info.status in ("FINISHED", "FAILED")]
        return {run.data.tags["bitexp.key"]: run for run in ended}

    def log_trial(self, trial: Record, *files: Files) -> None:
        """Gives the trial and its networks their run ids, and logs whatever of them is missing."""
        links = {"Report": views.run_link(self.experiment_id, self.run_id, _REPORT)}
        # Sweeps of different studies can have trials and networks in common.
        with FileLock(self.location.state / "logging.lock"):
            if trial.children:
                family = trial.children[0].tags["bitexp.family"]
                links["Networks"] = views.tagged_link(self.networks_id, "bitexp.family", family)
                self._log_networks(trial.children, family, links)
            tags = {"bitexp.level": "trial", "mlflow.parentRunId": self.run_id}
            if run := self._logged(self.experiment_id, "bitexp.key", trial.key).get(trial.key):
                trial.run_id = self._completed(run, trial, files)
            else:
                trial.run_id = self.log_run(self.experiment_id, trial, tags, links, *files)

    def _log_networks(self, networks: list[Record], family: str, links: dict[str, str]) -> None:
        logged = self._logged(self.networks_id, "bitexp.family", family)
        tags = {"bitexp.level": "network", "bitexp.sweep": self.run_id, self._member_tag: "true"}
        for network in networks:
            if run := logged.get(network.key):
                network.run_id = self._completed(run, network, ())
                if self._member_tag not in run.data.tags:
                    self.client.set_tag(network.run_id, self._member_tag, "true")
            else:
                network.run_id = self.log_run(self.networks_id, network, tags, links)

    @property
    def _member_tag(self) -> str:
        """Marks every network of this study, whichever study logged it."""
        return f"bitexp.in.{self.tags['bitexp.study']}"

    def _completed(self, run: Run, record: Record, files: Sequence[Files]) -> str:
        """The run's id, once any of its files that are gone or out of date are logged again."""
        if not (has_same_children(run.data.tags, record) and has_its_files(run, self.location.uri)):
            contents = self._log_files(run.info.run_id, record, files)
            log_values(self.client, run.info.run_id, Record(tags=contents))
        return run.info.run_id

    def _log_files(self, run_id: str, record: Record, files: Sequence[Files]) -> dict[str, str]:
        """Logs the record and its other files, and returns the tags that account for them."""
        with written(partial(write_record, record), *files) as folder:
            self.client.log_artifacts(run_id, str(folder))
            return contents_tags(record, folder)

    def log_run(
        self,
        experiment_id: str,
        record: Record,
        tags: dict[str, str],
        links: dict[str, str],
        *files: Files,
    ) -> str:
        """Logs a record as a run that has ended, and returns its id."""
        tags = self.tags | tags | record.tags | {"bitexp.key": record.key}
        tags |= _described(record.tags[FINDING_TAG], links)
        run_id = self.client.create_run(experiment_id, tags=tags, run_name=record.name).info.run_id
        # Files go first: to place them, MLflow reads the run back with all of its metrics.
        contents = self._log_files(run_id, record, files)
        log_values(self.client, run_id, replace(record, tags=contents))
        self.client.set_terminated(run_id, "FAILED" if FAILURE_TAG in tags else "FINISHED")
        return run_id

    def is_live(self, run_id: str) -> bool:
        """Whether the run exists and is not deleted."""
        try:
            return self.client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def link(self, run_id: str, trial_number: int) -> None:
        """A run that another study logged keeps that link, and gains a second."""
        study = self.tags["bitexp.study"]
        is_own = self.client.get_run(run_id).data.tags["bitexp.study"] == study
        tags = {"optuna.trial" if is_own else f"optuna.trial.{study}": str(trial_number)}
        log_values(self.client, run_id, Record(tags=tags))

    def log_summary(self, sweep: Record, *files: Files) -> None:
        """Adds the results and the report to the sweep's run, and to twins that lost theirs."""
        tags = sweep.tags | self._log_files(self.run_id, sweep, files)
        tags |= _described(sweep.tags[FINDING_TAG], self._sweep_links(sweep))
        log_values(self.client, self.run_id, replace(sweep, params={}, tags=tags))
        query = (
            f"tags.`bitexp.study` = '{self.tags['bitexp.study']}' AND "
            "tags.`bitexp.level` = 'sweep' AND attributes.status = 'FINISHED'"
        )
        for run in search(self.client, [self.experiment_id], query):
            if has_same_children(run.data.tags, sweep):
                self._completed(run, replace(sweep, name=run.info.run_name), files)

    def _sweep_links(self, sweep: Record) -> dict[str, str]:
        links = {}
        if FINDING_TAG in sweep.tags:
            links["Report"] = views.run_link(self.experiment_id, self.run_id, _REPORT)
        if best := sweep.tags.get("bitexp.best_trial"):
            links["Best trial"] = views.run_link(self.experiment_id, best)
        if self.networks_id:
            links["Networks"] = views.tagged_link(self.networks_id, self._member_tag, "true")
        return links

    def where_to_look(self) -> str:
        """A link to the sweep, or the command that serves one."""
        if self.location.server:
            return f"{self.location.server}/{views.run_link(self.experiment_id, self.run_id)}"
        if self.location.is_databricks:
            return f"the experiment {self.name} of your workspace"
        return f"bitexp ui --experiment-name {shlex.quote(self.name)}"


def _described(finding: str, links: dict[str, str]) -> dict[str, str]:
    finding = printable(redact(finding))[:_LONGEST_FINDING]
    return {FINDING_TAG: finding, views.DESCRIPTION_TAG: views.description(finding, links)}


def _dataset(sweep: Record) -> Dataset:
    """A folder that is one side of a set is named after the set too."""
    data = sweep.params["data"]
    path = Path(data).absolute() if data in (".", "..") else Path(data)
    name = path.name or data
    if name.lower() in ("train", *TEST_FOLDERS):
        name = f"{path.absolute().parent.name}/{name}"
    return Dataset(printable(name), sweep.tags["digest.data"], "local", json.dumps({"uri": data}))
