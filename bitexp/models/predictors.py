"""The Lightning modules that extract bits from images and attack them."""

from collections.abc import Iterable, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from bitexp.attacks.base import Attack, Attacked, run_attack
from bitexp.borrow import placement
from bitexp.models.extraction import Features, capture
from bitexp.models.taps import Latent, Tap
from bitexp.models.trainer import quiet_trainer


class _Predictor(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Not a submodule: Lightning would move it between runs, and call eval() on exported models.
        self.held = (model,)
        self.results: list[Any] = []

    def run(self, batches: Iterable[Any]) -> list[Any]:
        with quiet_trainer(str(placement(self.held[0])[0])) as trainer:
            trainer.predict(self, iter(batches), return_predictions=False)
        results, self.results = self.results, []
        return results

    def on_predict_batch_end(self, outputs: Any, *_: Any, **__: Any) -> None:
        self.results.append(outputs)


class BitExtractor(_Predictor):
    """A batch of images -> the packed bits of the taps."""

    def __init__(self, model: nn.Module, taps: Sequence[Tap], latent: Latent | None) -> None:
        super().__init__(model)
        self.taps, self.latent = taps, latent

    def predict_step(self, images: Tensor) -> Features:
        return capture(self.held[0], images, self.taps, self.latent)


class Attacker(_Predictor):
    """A batch of 8-bit images and their seeds -> attacked 8-bit images."""

    def __init__(self, model: nn.Module, attack: Attack) -> None:
        super().__init__(model)
        self.attack = attack

    def predict_step(self, batch: tuple[Tensor, list[int]]) -> Attacked:
        return run_attack(self.attack, self.held[0], *batch)
