"""The callback's metrics behave as any that a LightningModule logs."""

import lightning.pytorch as pl
import mlflow
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from support import artifact, mlp
from torch.utils.data import DataLoader, TensorDataset

import bitexp

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("unrendered")]


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = mlp()

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", self.training_step(batch, _))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.fixture
def loader(pixels, digits):
    return DataLoader(TensorDataset(pixels[:256], torch.from_numpy(digits[1][:256])), 64)


def callback(**options):
    return bitexp.BitexpCallback(measures="robustness", attacks="fgsm", **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=list(callbacks), accelerator="cpu", **quiet | options)


@pytest.mark.parametrize("every", [1, 2], ids=["checked after training", "after validation"])
def test_early_stopping_and_checkpoints_can_monitor_it(loader, every):
    ours = callback(epochs=every)
    stopping = EarlyStopping("bitexp/robustness", min_delta=1, patience=1, mode="max")
    best = ModelCheckpoint(monitor="bitexp/robustness", mode="max")
    trainer(stopping, best, ours, max_epochs=9, check_val_every_n_epoch=every).fit(
        Learner(), loader, loader
    )
    assert list(ours.records) == [every, 2 * every]
    highest = max(record.metrics["robustness"] for record in ours.records.values())
    assert float(best.best_model_score) == pytest.approx(highest)


def test_records_survive_resuming(loader):
    before, after = ([callback(), callback(epsilons=0.2)] for _ in range(2))
    (first := trainer(*before, max_epochs=2)).fit(Learner(), loader, loader)
    file = first.checkpoint_callback.best_model_path
    assert torch.load(file, weights_only=True)
    trainer(*after, max_epochs=3).fit(Learner(), loader, loader, ckpt_path=file)
    for old, new in zip(before, after, strict=True):
        assert list(new.records) == [1, 2, 3] and new.records[2].metrics == old.records[2].metrics
        np.testing.assert_equal(new.records[2].arrays, old.records[2].arrays)


def test_validation_alone_analyses(loader):
    (found,) = trainer(ours := callback(epochs=5)).validate(Learner(), loader, verbose=False)
    assert found["bitexp/robustness"] == pytest.approx(ours.records[0].metrics["robustness"])


def test_an_mlflow_logger_gets_the_report_and_lightnings_own_steps(client, loader, request):
    # The logger sets MLflow's address for the whole process.
    request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
    logger = MLFlowLogger(tracking_uri=client.tracking_uri)
    trainer(callback(), max_epochs=2, logger=logger).fit(Learner(), loader, loader)
    ours, theirs = (
        [metric.step for metric in client.get_metric_history(logger.run_id, name)]
        for name in ("bitexp/robustness", "loss")
    )
    assert ours == theirs == [3, 7]
    assert "FGSM robustness is" in artifact(client, logger.run_id, "bitexp/report.html").read_text()
