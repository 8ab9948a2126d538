"""The run tree of one sweep: its own run, a run for each trial, and one for each network."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow.entities import Dataset, DatasetInput
from mlflow.exceptions import MlflowException

from bitexp.errors import InputError, one_line
from bitexp.records import FAILURE_TAG, Record
from bitexp.tracking.artifacts import write_record
from bitexp.tracking.location import Location
from bitexp.tracking.runs import Files, log_files, log_values, search

DEFAULT_EXPERIMENT = "bitexp"


def view_path(experiment_id: str, run_id: str = "") -> str:
    """The UI's training view of a run or, without one, of an experiment's sweeps."""
    path = f"/#/experiments/{experiment_id}/runs"
    if run_id:
        return f"{path}/{run_id}?workflowType=machine_learning"
    return f"{path}?workflowType=machine_learning&searchFilter=" + quote(
        "tags.`bitexp.level` = 'sweep'"
    )


class Tracker:
    """A trial's or network's run counts as logged once it has ended, which is written last."""

    def __init__(self, kind: str, study: str, experiment_name: str | None) -> None:
        self.location = Location.current()
        self.client = self.location.create()
        self.tags = {"bitexp.experiment": kind, "bitexp.study": study}
        # Taken out of the environment, so that only the first sweep adopts the launcher's run.
        self.run_id = os.environ.pop("MLFLOW_RUN_ID", "")
        self._known_params: list[str] = []
        if self.run_id:
            self._adopt(experiment_name)
        else:
            self.name = experiment_name or os.environ.get(
                "MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT
            )
            self.experiment_id = self._experiment(self.name)

    def _adopt(self, experiment_name: str | None) -> None:
        try:
            run = self.client.get_run(self.run_id)
        except MlflowException:
            raise InputError(
                f"the run {self.run_id} that `mlflow run` made is not in this store; "
                "give MLFLOW_TRACKING_URI as an absolute path"
            ) from None
        self.experiment_id, self._known_params = run.info.experiment_id, list(run.data.params)
        self.name = self.client.get_experiment(self.experiment_id).name
        if experiment_name not in (None, self.name):
            raise InputError(
                "under `mlflow run`, choose the experiment with its own --experiment-name"
            )

    def _experiment(self, name: str) -> str:
        with FileLock(self.location.state / "store.lock"):
            found = self.client.get_experiment_by_name(name)
            if found is None:
                tags = {"mlflow.experimentKind": "custom_model_development"}
                return self.client.create_experiment(name, self.location.artifact_root(name), tags)
        if found.lifecycle_stage != "active":
            raise InputError(
                f"the experiment {name!r} is deleted; restore it, or use --experiment-name"
            )
        return found.experiment_id

    @cached_property
    def networks_id(self) -> str:
        """The experiment that holds the networks' runs."""
        return self._experiment(f"{self.name}-networks")

    @contextmanager
    def sweep(self, record: Record) -> Iterator[None]:
        """Runs a sweep's body. The caller holds the study's lock, so no other is running it."""
        self._close_leftovers()
        tags = self.tags | {"bitexp.level": "sweep"}
        if not self.run_id:
            self.run_id = self.client.create_run(self.experiment_id, tags=tags).info.run_id
        # The UI shows only the start of a name, so the part that is always different goes there.
        record.name = f"{self.tags['bitexp.experiment']} {self.run_id[:4]} {record.name}"
        record.run_id = self.run_id
        try:
            record.tags |= tags | {"mlflow.runName": record.name}
            log_values(self.client, self.run_id, record, known=self._known_params)
            data = record.params["data"]
            source = json.dumps({"uri": data})
            dataset = Dataset(Path(data).name or data, record.tags["digest.data"], "local", source)
            self.client.log_inputs(self.run_id, [DatasetInput(dataset)])
            yield
        except BaseException as error:
            failed = isinstance(error, Exception)
            # The store itself may be what failed; the next run of this study then tidies up.
            with suppress(Exception):
                reason = one_line(error) if failed else "interrupted"
                self.client.set_tag(self.run_id, FAILURE_TAG, reason[:5000])
                self.client.set_terminated(self.run_id, "FAILED" if failed else "KILLED")
                self._close_leftovers()
                self.location.flush()
            raise
        self.client.set_terminated(self.run_id)
        self.location.flush()

    def _close_leftovers(self) -> None:
        networks = self.client.get_experiment_by_name(f"{self.name}-networks")
        experiments = [self.experiment_id, *([networks.experiment_id] if networks else [])]
        query = (
            f"tags.`bitexp.study` = '{self.tags['bitexp.study']}' AND attributes.status = 'RUNNING'"
        )
        for run in list(search(self.client, experiments, query)):
            self.client.set_terminated(run.info.run_id, "KILLED")
            if run.data.tags["bitexp.level"] != "sweep":
                self.client.delete_run(run.info.run_id)

    def _logged(self, experiment_id: str, tag: str, value: str) -> dict[str, str]:
        """Key -> run id, of the runs that have a tag and were logged whole."""
        runs = search(self.client, [experiment_id], f"tags.`{tag}` = '{value}'")
        whole = [run for run in runs if run.info.status in ("FINISHED", "FAILED")]
        return {run.data.tags["bitexp.key"]: run.info.run_id for run in whole}

    def log_trial(self, trial: Record, *files: Files) -> None:
        """Gives the trial and its networks their run ids, logging those that have no run yet."""
        if trial.children:
            logged = self._logged(
                self.networks_id, "bitexp.family", trial.children[0].tags["bitexp.family"]
            )
            for network in trial.children:
                tags = {"bitexp.level": "network", "bitexp.sweep": self.run_id}
                network.run_id = logged.get(network.key) or self.log_run(
                    self.networks_id, network, tags
                )
        logged = self._logged(self.experiment_id, "bitexp.key", trial.key)
        tags = {"bitexp.level": "trial", "mlflow.parentRunId": self.run_id}
        trial.run_id = logged.get(trial.key) or self.log_run(
            self.experiment_id, trial, tags, *files
        )

    def log_run(
        self, experiment_id: str, record: Record, tags: dict[str, str], *files: Files
    ) -> str:
        """Logs a record as a run that has ended, and returns its id."""
        tags = self.tags | tags | record.tags | {"bitexp.key": record.key}
        run_id = self.client.create_run(experiment_id, tags=tags, run_name=record.name).info.run_id
        # Files go first: to place them, MLflow reads the run back with all of its metrics.
        log_files(self.client, run_id, partial(write_record, record), *files)
        log_values(self.client, run_id, replace(record, tags={}))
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
        """Adds the results and the report to the sweep's own run."""
        log_values(self.client, self.run_id, replace(sweep, params={}))
        log_files(self.client, self.run_id, partial(write_record, sweep), *files)

    def where_to_look(self) -> str:
        """A link to the sweep, or the command that serves one."""
        if self.location.server:
            return self.location.server + view_path(self.experiment_id, self.run_id)
        return f"bitexp ui --experiment-name {shlex.quote(self.name)}"
