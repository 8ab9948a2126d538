"""Auto-PGD (Croce and Hein 2020) within an L-infinity budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitexp.attacks.base import (
    BudgetedAttack,
    Model,
    by_image,
    labels_to_leave,
    log_odds_against,
    uniform_noise,
)

# The weight of the new step, against that of the one before.
_NEW_STEP_WEIGHT = 0.75
# The step is halved unless this share of the steps since the last checkpoint raised the loss.
_ENOUGH_RISES = 0.75


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which the step size is reviewed, each with the steps since the last review.

    These are the paper's shares of the whole, rounded up. Those that coincide count once.
    """
    reviews, previous = {}, 0
    percent = gap = 22
    while (step := math.ceil(percent * steps / 100)) < steps:
        if step > previous:
            reviews[step], previous = step - previous, step
        gap = max(gap - 3, 6)
        percent += gap
    return reviews


class _Highest:
    """For each image, the point of highest loss among those offered, and its gradient."""

    def __init__(self, images: Tensor) -> None:
        self.point, self.gradient = images.clone(), torch.zeros_like(images)
        self.loss = images.new_full((len(images),), -torch.inf)

    def offer(self, point: Tensor, gradient: Tensor, loss: Tensor) -> None:
        higher = loss > self.loss
        self.point[higher], self.gradient[higher] = point[higher], gradient[higher]
        self.loss = torch.maximum(self.loss, loss)


@dataclass(frozen=True)
class APGD(BudgetedAttack):
    """PGD with momentum, whose step starts at twice epsilon and halves when progress stalls.

    The log odds against the label rise and fall with the cross-entropy, so they give its schedule
    as well as its direction, even where it rounds to zero.
    """

    steps: int = 10

    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The point of highest loss that fools the model or, if none does, of highest loss."""
        if not self.epsilon:
            return images
        labels = labels_to_leave(model, images, labels)
        return self._climb(model, images, labels, seeds, until_fooled=False)[0]

    def withstanding(
        self, model: Model, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """The rows that keep their label at every step. A fooled image is attacked no further."""
        _, fooled = self._climb(model, images, labels, seeds, until_fooled=True)
        return (~fooled).nonzero()[:, 0]

    def _climb(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        seeds: Sequence[int],
        *,
        until_fooled: bool,
    ) -> tuple[Tensor, Tensor]:
        """Each image's best point, and whether it fools the model."""
        low, high = (images - self.epsilon).clamp(min=0), (images + self.epsilon).clamp(max=1)
        point = (images + self.epsilon * uniform_noise(images, seeds).to(images)).clamp(low, high)
        best, best_fooling = _Highest(images), _Highest(images)
        fooled = torch.zeros_like(labels, dtype=torch.bool)
        size = images.new_full((len(images),), 2 * self.epsilon)
        previous, was_halved = point, torch.zeros_like(fooled)
        reviews, losses = checkpoints(self.steps), []
        for step in range(self.steps + 1):
            active = ~fooled if until_fooled else torch.ones_like(fooled)
            if not active.any():
                break
            is_last = step == self.steps
            gradient, loss, fools = _evaluate(model, point, labels, active, is_last=is_last)
            fooled |= fools
            best.offer(point, gradient, loss)
            best_fooling.offer(point, gradient, loss.where(fools, -torch.inf))
            losses.append(loss)
            if step == 0:
                reviewed_loss = loss
            if step in reviews:
                rises = (torch.stack(losses[-reviews[step] - 1 :]).diff(dim=0) > 0).sum(dim=0)
                has_stalled = ~was_halved & (best.loss <= reviewed_loss)
                was_halved = (rises < _ENOUGH_RISES * reviews[step]) | has_stalled
                size, reviewed_loss = torch.where(was_halved, size / 2, size), best.loss
                point = torch.where(by_image(was_halved, images), best.point, point)
                gradient = torch.where(by_image(was_halved, images), best.gradient, gradient)
            target = (point + by_image(size, images) * gradient.sign()).clamp(low, high)
            if step:
                coasting = 2 * point - previous
                target = torch.lerp(coasting, target, _NEW_STEP_WEIGHT).clamp(low, high)
            previous, point = point, target
        return torch.where(by_image(fooled, images), best_fooling.point, best.point), fooled


def _evaluate(
    model: Model, points: Tensor, labels: Tensor, active: Tensor, *, is_last: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient, the loss and whether the model is fooled. Only active rows are run."""
    gradient, fools = torch.zeros_like(points), torch.zeros_like(active)
    loss = points.new_full((len(points),), -torch.inf)
    if is_last:
        logits = model.logits(points[active], scratch=True)
    else:
        gradient[active], logits = model.gradient(points[active], labels[active], log_odds_against)
    loss[active] = log_odds_against(logits.to(loss), labels[active])
    fools[active] = logits.argmax(dim=1) != labels[active]
    return gradient, loss, fools
