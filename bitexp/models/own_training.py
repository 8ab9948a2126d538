"""Training a user's LightningModule, the same way each time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from bitexp.data.randomness import seed_generators
from bitexp.errors import InputError
from bitexp.models.trainer import quiet_trainer


class DivergedError(ArithmeticError):
    """Training reached NaN or infinity."""


def require_lightning(module: Any, builder: str) -> LightningModule:
    """Refuses anything else."""
    if not isinstance(module, LightningModule):
        raise InputError(
            f"{builder} returned a {type(module).__name__}; it must return a LightningModule of "
            "lightning.pytorch"
        )
    return module


class _Watch(Callback):
    """Seeds training, keeps each epoch's mean loss, and ends a run that has diverged."""

    def __init__(self, seed: int, after_epoch: Callable[[int], None]) -> None:
        self.losses: list[float] = []
        self._seed, self._after_epoch, self._steps = seed, after_epoch, list[Tensor]()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # After seed_everything, Lightning would start every replicate from that one seed.
        seed_generators(self._seed, module.device)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self._steps.append(loss.detach().mean())

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if self._steps:
            self.losses.append(float(torch.stack(self._steps).mean()))
            self._steps.clear()
        if not np.isfinite(self.losses).all():
            raise DivergedError(f"it diverged: the loss was {self.losses[-1]} in epoch {epoch}")
        if any(weights.isnan().any() for weights in module.parameters()):
            raise DivergedError(f"it diverged: its weights held NaN after epoch {epoch}")
        self._after_epoch(epoch)


def fit(
    module: LightningModule,
    loader: Any,
    *,
    epochs: int,
    seed: int,
    device: str,
    after_epoch: Callable[[int], None],
) -> list[float]:
    """Trains the module, and returns each epoch's mean loss if its steps return theirs."""
    watch = _Watch(seed, after_epoch)
    with quiet_trainer(device, epochs=epochs, callbacks=[watch]) as trainer:
        trainer.fit(module, loader)
    return watch.losses


def weights_of(module: nn.Module) -> dict[str, np.ndarray]:
    """The tensors of its state, with bfloat16, which NumPy lacks, as float32."""
    tensors = {k: v.cpu() for k, v in module.state_dict().items() if isinstance(v, Tensor)}
    return {k: (v.float() if v.dtype == torch.bfloat16 else v).numpy() for k, v in tensors.items()}
