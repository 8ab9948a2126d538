"""Logging bitexp's measures during a user's own Lightning training."""

import json
from collections.abc import Callable, Collection
from typing import Any, Unpack

import mlflow
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from bitexp.data.sides import single_loader
from bitexp.errors import InputError
from bitexp.functions.analyse import Examples
from bitexp.logged_analysis import log_analysis_files
from bitexp.records import Record
from bitexp.settings.keywords import AnalysisKeywords
from bitexp.settings.measures import AnalysisOptions
from bitexp.tracking.runs import log_values


class BitexpCallback(Callback):
    """Analyses the model after chosen epochs, without changing how it trains.

    ``images`` and ``labels`` are as for ``analyse_model``, and so are the options. By default the
    images are the Trainer's validation data. They are read once, when training starts.

    ``epochs`` is a period or a list of epochs, counted from 1. ``model`` picks the classifier out
    of the LightningModule, if its own ``forward`` is not that. ``trainer.validate`` analyses too.

    Metrics are logged as ``bitexp/...``, where loggers, ``EarlyStopping`` and ``ModelCheckpoint``
    find them, and to the active MLflow run. An MLflow run also gets the last analysis's report.
    ``records`` keeps everything by epoch, and is saved in checkpoints.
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
        self._analysed_epoch = 0
        self._latest: Record | None = None

    def _classifier(self, module: LightningModule) -> nn.Module:
        return self.pick(module) if self.pick else module

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Bad input should fail now, not after the first hours of training."""
        self._analysed_epoch = 0
        self._read(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validation on its own always analyses."""
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._read(trainer, pl_module)

    def _read(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        images = self.images
        if images is None:
            if trainer.val_dataloaders is None:
                raise InputError("the callback needs images, or a Trainer with validation data")
            images = single_loader(trainer.val_dataloaders)
        with isolate_rng():
            self._examples = Examples.read(images, self.labels, self.options)
            if not any(map(nn.parameter.is_lazy, module.parameters())):
                self._examples.analysis(self._classifier(module))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A callback that monitors a metric may look for it when the epoch's validation ends."""
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._analyse(trainer, pl_module, trainer.current_epoch)
        elif trainer.is_last_batch and not trainer.sanity_checking:
            self._analyse_if_due(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Analyses the model, unless the epoch's validation has done so."""
        self._analyse_if_due(trainer, pl_module)

    def _analyse_if_due(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, chosen = trainer.current_epoch + 1, self.epochs
        is_due = epoch in chosen if isinstance(chosen, Collection) else epoch % chosen == 0
        if is_due and epoch != self._analysed_epoch:
            self._analysed_epoch = epoch
            self._analyse(trainer, module, epoch)

    def _analyse(self, trainer: Trainer, module: LightningModule, epoch: int) -> None:
        metrics = {}
        if self._examples is not None:
            with isolate_rng():
                record = self._examples.analyse(self._classifier(module))
            self.records[epoch] = self._latest = record
            metrics = {
                f"bitexp/{k}": float(v) for k, v in (record.metrics | {"epoch": epoch}).items()
            }
            if run_id := _run_without_logger(trainer):
                # Lightning counts its steps from 0.
                step, values = (
                    max(trainer.global_step - 1, 0),
                    Record(metrics=metrics, notes=record.notes),
                )
                log_values(mlflow.MlflowClient(), run_id, values, step=step)
        # Every process needs the values, or they would disagree about when to stop.
        module.log_dict(trainer.strategy.broadcast(metrics), batch_size=1, add_dataloader_idx=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Ends a validation that ran on its own."""
        if trainer.state.fn == TrainerFn.VALIDATING:
            self._finish(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Logs the last report, and lets go of the held images."""
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        record, self._latest, self._examples = self._latest, None, None
        if record is None:
            return
        for logger in _mlflow_loggers(trainer):
            log_analysis_files(logger.experiment, str(logger.run_id), record)
        if run_id := _run_without_logger(trainer):
            log_analysis_files(mlflow.MlflowClient(), run_id, record)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Saves ``records`` as text and tensors, which load without running code."""
        checkpoint[self._checkpoint_key(trainer)] = {
            epoch: (
                json.dumps(record.plain()),
                {k: torch.tensor(a.copy()) for k, a in record.arrays.items()},
            )
            for epoch, record in self.records.items()
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Takes back the ``records`` of the epochs before the checkpoint."""
        for epoch, (text, tensors) in checkpoint.get(self._checkpoint_key(trainer), {}).items():
            arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
            self.records[epoch] = Record(**json.loads(text), arrays=arrays)

    def _checkpoint_key(self, trainer: Trainer) -> str:
        """Lightning's own ``state_key`` would refuse two callbacks that differ only in data."""
        ours = [each for each in trainer.callbacks if isinstance(each, BitexpCallback)]  # type: ignore[attr-defined]
        return f"bitexp_records_{ours.index(self)}"


def _mlflow_loggers(trainer: Trainer) -> list[MLFlowLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, MLFlowLogger)]


def _run_without_logger(trainer: Trainer) -> str | None:
    """The active MLflow run, unless one of the Trainer's loggers writes to it."""
    run, logged = mlflow.active_run(), [logger.run_id for logger in _mlflow_loggers(trainer)]
    return run.info.run_id if run and run.info.run_id not in logged else None
