"""``mlflow.models.evaluate(..., evaluators="bitexp")``.

MLflow imports this module for every evaluation, so it loads nothing heavy until it is asked for.
"""

import sys
from functools import partial
from typing import Any

from mlflow import MlflowClient
from mlflow.models.evaluation import EvaluationResult, ModelEvaluator

from bitexp.errors import InputError

_OWN_OPTIONS = {"pixel_range", "relay_layer", "class_pairs"}


class Evaluator(ModelEvaluator):
    name = "bitexp"

    @classmethod
    def can_evaluate(cls, *, model_type: str, evaluator_config: Any, **_: Any) -> bool:
        # MLflow passes the same arguments whether it polls every installed evaluator or runs one
        # that the user named. Only the caller differs; if that is ever renamed, we stay out.
        named = sys._getframe(1).f_code.co_name == "_evaluate"
        return named or model_type == "bitexp" or bool(_OWN_OPTIONS & set(evaluator_config or ()))

    def evaluate(
        self, *, dataset: Any, run_id: str, evaluator_config: Any, model: Any = None, **context: Any
    ) -> EvaluationResult:
        from bitexp.analysis.model import analyse_model
        from bitexp.records import Record
        from bitexp.reports.publish import write_analysis
        from bitexp.tracking.artifacts import write_record
        from bitexp.tracking.runs import log_files, log_values

        if not hasattr(model, "get_raw_model"):
            raise InputError(
                "bitexp needs the URI of a logged PyTorch model; for a module, call "
                "bitexp.analyse_model"
            )
        if dataset.labels_data is None:
            raise InputError("bitexp needs targets=, one label for each row")
        options = _signature_shape(model) | dict(evaluator_config or {})
        record = analyse_model(
            model.get_raw_model(), dataset.features_data, dataset.labels_data, **options
        )
        record.name = "bitexp analysis"
        # MLflow logs the returned metrics itself, but only for a model that has an id.
        metrics = {} if context.get("model_id") else record.metrics
        client = MlflowClient()
        log_values(client, run_id, Record(metrics=metrics, tags=record.tags, notes=record.notes))
        log_files(
            client,
            run_id,
            partial(write_record, record),
            partial(write_analysis, record),
            under="bitexp",
        )
        return EvaluationResult(metrics=record.metrics, artifacts={})


def _signature_shape(model: Any) -> dict[str, Any]:
    schema = model.metadata.get_input_schema()
    if schema and schema.is_tensor_spec() and min(schema.inputs[0].shape[1:], default=0) > 0:
        return {"input_shape": schema.inputs[0].shape[1:]}
    return {}
