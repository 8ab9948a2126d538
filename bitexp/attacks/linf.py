"""Attacks within an L-infinity budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitexp.attacks.base import (
    BudgetedAttack,
    Model,
    labels_to_leave,
    log_odds_against,
    uniform_noise,
)
from bitexp.attacks.search import IterativeAttack


def sign_step(
    images: Tensor, signs: Tensor, size: float, top: int = 1, out: Tensor | None = None
) -> Tensor:
    """The images moved by ``size`` along the signs, and clipped to between 0 and ``top``."""
    return torch.add(images, signs, alpha=size, out=out).clamp_(0, top)


@dataclass(frozen=True)
class FGSM(BudgetedAttack):
    """One step of epsilon along the sign of the gradient (Goodfellow et al. 2015)."""

    def _perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The step, which draws nothing."""
        gradient, _ = model.gradient(images, labels, log_odds_against)
        return sign_step(images, gradient.sign_(), self.epsilon)

    @property
    def stored_form(self) -> "FGSM":
        """A step of one grey level holds the signs, which serve every epsilon."""
        return FGSM(1 / 255)

    def derive(self, clean: Tensor, stored: Tensor) -> Tensor:
        """The stored step, stretched to this epsilon."""
        signs, levels = stored.short() - clean, round(self.epsilon * 255)
        return sign_step(clean.short(), signs, levels, top=255).to(torch.uint8)


@dataclass(frozen=True)
class PGD(BudgetedAttack, IterativeAttack):
    """Projected steps of epsilon / 4 from a random start (Madry et al. 2018)."""

    steps: int = 10
    random_start: bool = True

    def _perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The images after the last step."""
        labels = labels_to_leave(model, images, labels)
        moved, guide = self._start(images, seeds), self.search_on(model, self.epsilon).guide
        for _ in range(self.steps):
            moved = self._step(images, moved, guide.gradient(moved, labels, log_odds_against)[0])
        return moved

    def withstanding(
        self, model: Model, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """The rows that keep their label at every step. A fooled image is attacked no further."""
        rows, moved = torch.arange(len(images), device=images.device), self._start(images, seeds)
        search = self.search_on(model, self.epsilon)
        for _ in range(self.steps):
            gradient, logits = search.guide.gradient(moved, labels[rows], log_odds_against)
            kept = ~search.fools(moved, labels[rows], logits)
            moved = self._step(images, moved, gradient)
            if not kept.all():
                rows, images, moved = rows[kept], images[kept], moved[kept]
            if not len(rows):
                return rows
        return rows[model.logits(moved, scratch=True).argmax(dim=1) == labels[rows]]

    def _start(self, images: Tensor, seeds: Sequence[int]) -> Tensor:
        if not self.random_start:
            return images
        return sign_step(images, uniform_noise(images, seeds).to(images), self.epsilon)

    def _step(self, images: Tensor, moved: Tensor, gradient: Tensor) -> Tensor:
        stepped = sign_step(moved, gradient.sign_(), self.epsilon / 4)
        return stepped.clamp_(images - self.epsilon, images + self.epsilon)
