"""Logging bitexp's measures during a user's own Lightning training."""

from collections.abc import Callable, Collection
from typing import Any, Unpack

import mlflow
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from bitexp.data.sides import single_loader
from bitexp.errors import InputError
from bitexp.functions.analyse import AnalysisKeywords, Examples
from bitexp.records import Record
from bitexp.settings.measures import AnalysisOptions
from bitexp.tracking.runs import log_values


class BitexpCallback(Callback):
    """Analyses the model after chosen epochs, without changing how it trains.

    ``images`` and ``labels`` are as for ``analyse_model``, and so are the options. By default the
    images are the Trainer's validation data. They are read once, when training starts.

    ``epochs`` is a period or a list of epochs, counted from 1. ``model`` picks the classifier out
    of the LightningModule, if its own ``forward`` is not that. Metrics go, as ``bitexp/...``, to
    the Trainer's loggers and to the active MLflow run; ``records`` keeps everything by epoch.
    """

    def __init__(
        self,
        images: Any = None,
        labels: Any = None,
        *,
        epochs: int | Collection[int] = 1,
        model: Callable[[LightningModule], nn.Module] | None = None,
        **options: Unpack[AnalysisKeywords],
    ) -> None:
        if min([epochs] if not isinstance(epochs, Collection) else epochs, default=0) < 1:
            raise InputError("epochs is a period or a list of epochs, counted from 1")
        self.images, self.labels, self.epochs, self.pick = images, labels, epochs, model
        self.options = AnalysisOptions.parse(options)
        self.records: dict[int, Record] = {}
        self._examples: Examples | None = None

    def _classifier(self, module: LightningModule) -> nn.Module:
        return self.pick(module) if self.pick else module

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Bad input should fail now, not after the first hours of training."""
        if not trainer.is_global_zero:
            return
        images = self.images
        if images is None:
            if trainer.val_dataloaders is None:
                raise InputError("the callback needs images, or a Trainer with validation data")
            images = single_loader(trainer.val_dataloaders)
        with isolate_rng():
            self._examples = Examples.read(images, self.labels, self.options)
            if not any(map(nn.parameter.is_lazy, pl_module.parameters())):
                self._examples.analysis(self._classifier(pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Analyses the model if this epoch is one of those chosen."""
        epoch = trainer.current_epoch + 1
        is_list = isinstance(self.epochs, Collection)
        due = epoch in self.epochs if is_list else epoch % self.epochs == 0  # type: ignore[operator]
        if not due or self._examples is None:
            return
        with isolate_rng():
            record = self.records[epoch] = self._examples.analyse(self._classifier(pl_module))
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

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lets go of the held images."""
        self._examples = None
