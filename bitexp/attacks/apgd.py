"""Auto-PGD (Croce and Hein 2020) within an L-infinity budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from bitexp.attacks.search import IterativeAttack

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


class _Climb:
    """The state of the attack. Every attribute has a row for each image that is still in it."""

    def __init__(self, images: Tensor, labels: Tensor, epsilon: float, noise: Tensor) -> None:
        self.rows, self.labels = torch.arange(len(images), device=images.device), labels
        self.low, self.high = (images - epsilon).clamp_(min=0), (images + epsilon).clamp_(max=1)
        self.point = (images + epsilon * noise).clamp_(self.low, self.high)
        self.size = images.new_full((len(images),), 2 * epsilon)
        self.rises, self.was_halved = torch.zeros_like(labels), torch.zeros_like(labels).bool()

    def begin(self, gradient: Tensor, loss: Tensor) -> None:
        """Takes what the model says of the random start."""
        self.signs, self.previous = gradient.sign_(), self.point
        self.best_point, self.best_signs = self.point.clone(), self.signs.clone()
        self.loss = self.best_loss = self.reviewed_loss = loss

    def note(self, gradient: Tensor, loss: Tensor) -> None:
        """Takes what the model says of a later point."""
        self.signs, higher = gradient.sign_(), (loss > self.best_loss).nonzero()[:, 0]
        self.best_point.index_copy_(0, higher, self.point.index_select(0, higher))
        self.best_signs.index_copy_(0, higher, self.signs.index_select(0, higher))
        self.rises = self.rises + (loss > self.loss)
        self.loss, self.best_loss = loss, torch.maximum(self.best_loss, loss)

    def keep(self, kept: Tensor) -> None:
        """Goes on with only these of its rows."""
        for name, values in list(vars(self).items()):
            setattr(self, name, values.index_select(0, kept))

    def review(self, steps: int) -> None:
        """An image that has stalled in the last steps goes back to its best, at half the size."""
        has_stalled = ~self.was_halved & (self.best_loss <= self.reviewed_loss)
        self.was_halved = (self.rises < _ENOUGH_RISES * steps) | has_stalled
        self.size = torch.where(self.was_halved, self.size / 2, self.size)
        self.reviewed_loss, self.rises = self.best_loss, torch.zeros_like(self.rises)
        goes_back = by_image(self.was_halved, self.point)
        self.point = torch.where(goes_back, self.best_point, self.point)
        self.signs = torch.where(goes_back, self.best_signs, self.signs)

    def step(self, *, with_momentum: bool) -> None:
        """Moves to the next point."""
        target = torch.addcmul(self.point, by_image(self.size, self.point), self.signs)
        target.clamp_(self.low, self.high)
        if with_momentum:
            coasting = (2 * self.point).sub_(self.previous)
            target = coasting.lerp_(target, _NEW_STEP_WEIGHT).clamp_(self.low, self.high)
        self.previous, self.point = self.point, target


class _Visit(NamedTuple):
    """The images' rows in the batch, their points, the loss there, and which fool the model."""

    rows: Tensor
    point: Tensor
    loss: Tensor
    fools: Tensor


@dataclass(frozen=True)
class APGD(BudgetedAttack, IterativeAttack):
    """PGD with momentum, whose step starts at twice epsilon and halves when progress stalls.

    The log odds against the label rise and fall with the cross-entropy, so they give its schedule
    as well as its direction, even where it rounds to zero.
    """

    steps: int = 10

    def _perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The point of highest loss that fools the model or, if none does, of highest loss."""
        labels = labels_to_leave(model, images, labels)
        best, highest = images.clone(), images.new_full((len(images),), -torch.inf)
        fooled = torch.zeros_like(labels, dtype=torch.bool)
        for _, point, loss, fools in self._visits(model, images, labels, seeds, until_fooled=False):
            better = torch.where(fools == fooled, loss > highest, fools)
            best[better], highest[better] = point[better], loss[better]
            fooled |= fools
        return best

    def withstanding(
        self, model: Model, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """The rows that keep their label at every step. A fooled image is attacked no further."""
        for visit in self._visits(model, images, labels, seeds, until_fooled=True):
            standing = visit.rows[~visit.fools]
        return standing

    def _visits(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        seeds: Sequence[int],
        *,
        until_fooled: bool,
    ) -> Iterator[_Visit]:
        climb = _Climb(images, labels, self.epsilon, uniform_noise(images, seeds).to(images))
        reviews, search = checkpoints(self.steps), self.search_on(model, self.epsilon)
        for step in range(self.steps + 1):
            if is_last := step == self.steps:
                logits = model.logits(climb.point)
            else:
                gradient, logits = search.guide.gradient(
                    climb.point, climb.labels, log_odds_against
                )
            loss = log_odds_against(logits.to(images), climb.labels)
            if until_fooled and not is_last:
                fools = search.fools(climb.point, climb.labels, logits)
            else:
                fools = logits.argmax(dim=1) != climb.labels
            yield _Visit(climb.rows, climb.point, loss, fools)
            if is_last or (until_fooled and fools.all()):
                return
            (climb.note if step else climb.begin)(gradient, loss)
            if until_fooled and fools.any():
                climb.keep((~fools).nonzero()[:, 0])
            if step in reviews:
                climb.review(reviews[step])
            climb.step(with_momentum=step > 0)
