"""Reading logged results back into records, from MLflow alone."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException

from bitexp.errors import InputError, one_line
from bitexp.records import FAILURE_TAG, Record
from bitexp.threads import spans
from bitexp.tracking.artifacts import read_record
from bitexp.tracking.runs import search

_IDS_IN_A_QUERY = 100


def find_run(client: MlflowClient, run_id: str) -> Run:
    """The run, which must be one that bitexp logged."""
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        raise InputError(f"cannot find the run {run_id!r}: {one_line(error)}") from None
    if "bitexp.level" not in run.data.tags:
        raise InputError(f"the run {run_id} was not logged by a bitexp sweep")
    return run


def read_run(client: MlflowClient, run_id: str) -> tuple[Record, list[str]]:
    """A run's record, and the run ids of its children."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            record, children = read_record(
                lambda name: Path(client.download_artifacts(run_id, name, folder))
            )
        except (MlflowException, OSError) as error:
            raise InputError(
                f"the run {run_id} has no results; it was interrupted, or its artifacts are gone "
                f"({one_line(error)})"
            ) from None
    record.run_id = run_id
    return record, children


def read_sweep(client: MlflowClient, run_id: str) -> Record:
    """A sweep with its trials, and their networks' metrics."""
    run = find_run(client, run_id)
    if run.data.tags["bitexp.level"] != "sweep":
        parent = run.data.tags.get("mlflow.parentRunId") or run.data.tags["bitexp.sweep"]
        raise InputError(
            f"the run {run_id} is a {run.data.tags['bitexp.level']}; its sweep is {parent}"
        )
    sweep, trial_ids = read_run(client, run_id)
    for trial_id in trial_ids:
        trial, network_ids = read_run(client, trial_id)
        sweep.children.append(trial)
        trial.children = _read_networks(client, network_ids) if network_ids else []
    return sweep


def _read_networks(client: MlflowClient, run_ids: list[str]) -> list[Record]:
    experiment, runs = find_run(client, run_ids[0]).info.experiment_id, dict[str, Run]()
    for span in spans(len(run_ids), _IDS_IN_A_QUERY):
        query = f"attributes.run_id IN ({', '.join(map(repr, run_ids[span]))})"
        runs |= {run.info.run_id: run for run in search(client, [experiment], query, ViewType.ALL)}
    if missing := set(run_ids) - set(runs):
        raise InputError(
            f"{len(missing)} of the sweep's network runs are gone, such as {min(missing)}"
        )
    return [_network(runs[each]) for each in run_ids]


def _network(run: Run) -> Record:
    tags = {name: text for name, text in run.data.tags.items() if name == FAILURE_TAG}
    return Record(run.info.run_name, metrics=run.data.metrics, tags=tags, run_id=run.info.run_id)
