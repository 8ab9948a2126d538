"""A small CNN for 28 x 28 grey images, with the remedies of the dropout sweep."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import bitexp


class SmallCnn(LightningModule):
    """Two convolutions, then 20 tanh nodes as in the dropout paper, whose smearing is measured."""

    def __init__(
        self,
        smearing_penalty: float = 0.0,
        adversarial_epsilon: float = 0.0,
        learning_rate: float = 0.003,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hidden = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * 6 * 6, 20), nn.Tanh()),
        )
        self.output = nn.Linear(20, 10)

    def forward(self, images: Tensor) -> Tensor:
        """The logits."""
        return self.output(self.hidden(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The cross-entropy, with whichever remedies are on."""
        images, labels = batch
        if epsilon := self.hparams["adversarial_epsilon"]:
            loss = cross_entropy(self(images.requires_grad_()), labels)
            (slope,) = torch.autograd.grad(loss, images)
            images = (images.detach() + epsilon * slope.sign()).clamp(0, 1)
        hidden = self.hidden(images)
        loss = cross_entropy(self.output(hidden), labels)
        if weight := self.hparams["smearing_penalty"]:
            loss = loss + weight * bitexp.smearing_penalty(hidden, labels)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Adam."""
        return torch.optim.Adam(self.parameters(), self.hparams["learning_rate"], fused=True)
