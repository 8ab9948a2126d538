"""What all attacks share: the gradient, 8-bit rounding, and the one entry point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.borrow import as_input, evaluating
from bitexp.errors import InputError

Loss = Callable[[Tensor, Tensor], Tensor]


class Attack(Protocol):
    """Settings only. An image's result depends on its own seed, never on its batch mates."""

    def perturb(
        self, model: nn.Module, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """Moves [0, 1] images away from their labels, by default the model's own predictions.

        An image for which the attack found nothing comes back as NaN.
        """


@dataclass(frozen=True)
class Attacked:
    """8-bit images. Where ``found`` is false the attack failed, and the pixels mean nothing."""

    images: Tensor
    found: Tensor


def run_attack(attack: Attack, model: nn.Module, images: Tensor, seeds: Sequence[int]) -> Attacked:
    """Attacks 8-bit images, away from the model's predictions, and rounds the result."""
    if images.dtype != torch.uint8:
        raise InputError(f"attacks take 8-bit images, got {images.dtype}")
    with evaluating(model):
        moved = attack.perturb(model, as_input(model, images), None, seeds)
    found = ~moved.flatten(1).isnan().any(dim=1)
    return Attacked(to_levels(moved.nan_to_num()).cpu(), found.cpu())


def to_levels(images: Tensor) -> Tensor:
    return (images * 255).round().to(torch.uint8)


def grey_levels(epsilon: float) -> int:
    """The budget that 8-bit images can carry."""
    levels = math.floor(255 * epsilon + 1e-6)
    if epsilon > 0 and not levels:
        raise InputError(f"epsilon {epsilon:g} is below one grey level; use 0, or 1/255 or more")
    return levels


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, labels, reduction="none")


def minus_output(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.gather(1, labels[:, None])[:, 0]


def input_gradient(
    model: nn.Module, images: Tensor, labels: Tensor | None, loss: Loss = cross_entropy
) -> tuple[Tensor, Tensor]:
    """Each image's gradient of its own loss, and the logits. No parameter gets a gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = (images.clone() if images.is_inference() else images.detach()).requires_grad_()
        logits = model(inputs)
        if not logits.requires_grad:
            raise InputError("the model's outputs have no gradient; is its forward under no_grad?")
        targets = logits.argmax(dim=1) if labels is None else labels.clone()
        (gradient,) = torch.autograd.grad(loss(logits, targets).sum(), inputs)
    return gradient, logits.detach()


def uniform_noise(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """Draws from [-1, 1), each image's from its own seed."""
    draws = [np.random.default_rng(seed).random(like.shape[1:], np.float32) for seed in seeds]
    return torch.from_numpy(np.stack(draws) * 2 - 1).to(like.device)


def matched_noise(clean: Tensor, attacked: Tensor, seeds: Sequence[int]) -> Tensor:
    """The control: the attack's own 8-bit perturbation with random signs, clipped."""
    signs = torch.where(uniform_noise(clean, seeds) < 0, -1, 1).short()
    return (clean + (attacked.short() - clean) * signs).clamp(0, 255).to(torch.uint8)
