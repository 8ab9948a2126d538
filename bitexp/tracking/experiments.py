"""Choosing and making the MLflow experiments that sweeps log to."""

import os

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from bitexp.errors import InputError
from bitexp.tracking.location import Location
from bitexp.tracking.views import LIST_VIEW_TAGS

DEFAULT_EXPERIMENT = "bitexp"


def require_usable_name(location: Location, given: str | None) -> None:
    """Databricks names an experiment by a path in the workspace, so it has no default."""
    has_id = {"MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"} & set(os.environ) and not given
    name = given or os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)
    if location.is_databricks and not has_id and not name.startswith("/"):
        raise InputError("on Databricks, give experiment_name as a path, such as /Shared/bitexp")


def chosen_name(client: MlflowClient, given: str | None) -> str:
    """The setting, else MLflow's own choice, else the default."""
    if given:
        return given
    # mlflow.set_experiment sets this variable, and in MLflow it outranks the name's.
    if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        try:
            return client.get_experiment(number).name
        except MlflowException:
            raise InputError(
                f"MLflow's active experiment, {number}, is not in this store; give experiment_name"
            ) from None
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)


def open_experiment(client: MlflowClient, location: Location, name: str) -> Experiment:
    """The experiment, which is made if it is missing. A deleted one is refused."""
    with FileLock(location.state / "store.lock"):
        found = client.get_experiment_by_name(name)
        if found is None:
            tags = {"mlflow.experimentKind": "custom_model_development"}
            number = client.create_experiment(name, location.artifact_root(name), tags)
            return client.get_experiment(number)
    if found.lifecycle_stage != "active":
        raise InputError(
            f"the experiment {name!r} is deleted; restore it, or use --experiment-name"
        )
    return found


def add_list_view(client: MlflowClient, experiment: Experiment) -> None:
    """Saves the columns of the list of sweeps, unless the user has saved others in their place."""
    for name, view in LIST_VIEW_TAGS.items():
        if name not in experiment.tags:
            client.set_experiment_tag(experiment.experiment_id, name, view)
