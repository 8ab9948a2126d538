"""Attacks within an L-infinity budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitexp.attacks.base import input_gradient, uniform_noise


def sign_step(
    images: Tensor, signs: Tensor, size: float, top: int = 1, out: Tensor | None = None
) -> Tensor:
    return torch.add(images, signs, alpha=size, out=out).clamp_(0, top)


@dataclass(frozen=True)
class FGSM:
    """One step of epsilon along the sign of the gradient (Goodfellow et al. 2015)."""

    epsilon: float

    def perturb(
        self, model: nn.Module, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        return sign_step(images, input_gradient(model, images, labels)[0].sign(), self.epsilon)


@dataclass(frozen=True)
class PGD:
    """Projected steps of epsilon / 4 from a random start (Madry et al. 2018)."""

    epsilon: float
    steps: int = 10
    random_start: bool = True

    def perturb(
        self, model: nn.Module, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        if not self.epsilon:
            return images
        if labels is None:
            with torch.no_grad():
                labels = model(images).argmax(dim=1)
        low, high, moved = images - self.epsilon, images + self.epsilon, images
        if self.random_start:
            moved = sign_step(images, uniform_noise(images, seeds).to(images), self.epsilon)
        for _ in range(self.steps):
            signs = input_gradient(model, moved, labels)[0].sign_()
            moved = sign_step(moved, signs, self.epsilon / 4).clamp_(low, high)
        return moved
