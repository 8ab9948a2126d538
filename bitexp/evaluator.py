"""``mlflow.models.evaluate(..., evaluators="bitexp")``.

MLflow imports this module for every evaluation, so it loads nothing heavy until it is asked for.
"""

from dataclasses import replace
from itertools import count
from typing import Any

from mlflow import MlflowClient
from mlflow.models.evaluation import EvaluationResult, ModelEvaluator

from bitexp.errors import InputError

_OWN_OPTIONS = {"pixel_range", "relay_layer", "class_pairs"}


class Evaluator(ModelEvaluator):
    """Runs when it is named, for ``model_type="bitexp"``, or when one of its options is given.

    MLflow makes an instance for each evaluation. It asks a named evaluator once whether it can
    evaluate, and any other twice, since it polls them all first.
    """

    name = "bitexp"

    def __init__(self) -> None:
        self._times_asked = 0

    def can_evaluate(self, **_: Any) -> bool:  # type: ignore[override]
        """Always, since only ``evaluate`` can tell whether it was named."""
        self._times_asked += 1
        return True

    def evaluate(
        self,
        *,
        model_type: str,
        dataset: Any,
        run_id: str,
        evaluator_config: Any,
        model: Any = None,
        **context: Any,
    ) -> EvaluationResult | None:
        """Logs ``analyse_model``'s record to the run, or does nothing if it was only polled."""
        config = dict(evaluator_config or {})
        if self._times_asked > 1 and model_type != self.name and not _OWN_OPTIONS & set(config):
            return None
        from bitexp.functions.analyse import analyse_model
        from bitexp.logged_analysis import log_analysis_files
        from bitexp.tracking.runs import log_values

        if not hasattr(model, "get_raw_model"):
            raise InputError(
                "bitexp needs the URI of a logged PyTorch model; for a module, call "
                "bitexp.analyse_model"
            )
        # MLflow itself takes only tables, so a loader or a data module comes through the config.
        if (images := config.pop("data", None)) is not None:
            labels = None
        elif dataset.labels_data is None:
            raise InputError("bitexp needs targets=, one label for each row")
        else:
            images, labels = dataset.features_data, dataset.labels_data
        network = model.get_raw_model()
        record = analyse_model(network, images, labels, **_signature_shape(model) | config)
        # MLflow logs the returned metrics itself, but only for a model that has an id.
        metrics = {} if context.get("model_id") else record.metrics
        client = MlflowClient()
        params = _as_parameters(record.params, client.get_run(run_id).data.params)
        log_values(client, run_id, replace(record, params=params, metrics=metrics, histories={}))
        log_analysis_files(client, run_id, record)
        return EvaluationResult(metrics=record.metrics, artifacts={})


def _as_parameters(options: dict[str, str], logged: dict[str, str]) -> dict[str, str]:
    """As ``bitexp.k``. Parameters cannot change, so a run's next options are ``bitexp_2.k``."""
    for number in count(1):
        prefix = "bitexp." if number == 1 else f"bitexp_{number}."
        params = {prefix + name: value for name, value in options.items()}
        if all(logged.get(name, value) == value for name, value in params.items()):
            break
    return params


def _signature_shape(model: Any) -> dict[str, Any]:
    schema = model.metadata.get_input_schema()
    if schema and schema.is_tensor_spec() and min(schema.inputs[0].shape[1:], default=0) > 0:
        return {"input_shape": schema.inputs[0].shape[1:]}
    return {}
