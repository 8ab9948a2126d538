"""The Lightning module that takes a sweep's batches through the pipeline."""

from collections.abc import Callable, Iterable

from lightning.pytorch import LightningModule

from bitexp.models.trainer import quiet_trainer


class Predictor(LightningModule):
    """Each batch is a step that attacks or reads some images, and stores what it finds.

    The model under study is no submodule, so Lightning neither moves it nor changes its mode.
    """

    def predict_step(self, step: Callable[[], None]) -> None:
        """Runs one step."""
        step()

    def run(self, steps: Iterable[Callable[[], None]], device: str) -> None:
        """Runs the steps in a Trainer's prediction loop."""
        with quiet_trainer(device) as trainer:
            trainer.predict(self, iter(steps), return_predictions=False)
