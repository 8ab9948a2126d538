"""Logging bitexp's measures during a user's own Lightning training."""

from collections.abc import Callable, Collection
from typing import Any

import mlflow
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from bitexp.analysis.model import Analysis
from bitexp.errors import InputError
from bitexp.records import Record
from bitexp.settings.analysis import AnalysisOptions
from bitexp.tracking.runs import log_values


class BitexpCallback(Callback):
    """Analyses the model after chosen epochs, without changing how it trains.

    ``epochs`` is a period or a list of epochs, counted from 1. ``model`` picks the classifier out
    of the LightningModule, if its own ``forward`` is not that. The options are ``analyse_model``'s.
    Metrics go, as ``bitexp/...``, to the Trainer's loggers and to the active MLflow run;
    ``records`` keeps everything by epoch.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        *,
        epochs: int | Collection[int] = 1,
        model: Callable[[LightningModule], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        if min([epochs] if not isinstance(epochs, Collection) else epochs, default=0) < 1:
            raise InputError("epochs is a period or a list of epochs, counted from 1")
        self.images, self.labels, self.epochs, self.pick = images, labels, epochs, model
        self.options = AnalysisOptions.parse(options)
        self.records: dict[int, Record] = {}

    def _analysis(self, module: LightningModule) -> Analysis:
        return Analysis(
            self.pick(module) if self.pick else module, self.images, self.labels, self.options
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Bad input should fail now, not after the first hours of training."""
        if any(map(nn.parameter.is_lazy, pl_module.parameters())):
            return
        with isolate_rng():
            self._analysis(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        due = (
            epoch % self.epochs == 0
            if not isinstance(self.epochs, Collection)
            else epoch in self.epochs
        )
        if not (due and trainer.is_global_zero):
            return
        with isolate_rng():
            record = self.records[epoch] = self._analysis(pl_module).run()
        metrics = {
            f"bitexp/{name}": value for name, value in (record.metrics | {"epoch": epoch}).items()
        }
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        run = mlflow.active_run()
        logged = [logger.run_id for logger in trainer.loggers if isinstance(logger, MLFlowLogger)]
        if run and run.info.run_id not in logged:
            values = Record(metrics=metrics, notes=record.notes)
            log_values(mlflow.MlflowClient(), run.info.run_id, values, step=trainer.global_step)
