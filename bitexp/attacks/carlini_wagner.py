"""The L2 attack of Carlini and Wagner (2017)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitexp.attacks.base import input_gradient, to_levels

# Black and white start this far inside the box: near enough to round back to themselves, far
# enough that tanh is not flat and they can move.
_INSET = 0.4 / 255


def _margin(logits: Tensor, labels: Tensor) -> Tensor:
    """By how much the label leads the best other class; zero once it does not."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return (own - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)).clamp(min=0)


@dataclass(frozen=True)
class CarliniWagner:
    """Minimises squared distance + c * margin in tanh space, searching for each image's c.

    With ``rounded``, the model sees each candidate as 8-bit pixels and the gradient passes straight
    through the rounding, so only candidates that succeed as real images are kept.
    """

    rounds: int = 3
    steps: int = 50
    learning_rate: float = 0.01
    rounded: bool = True

    def perturb(
        self, model: nn.Module, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        if labels is None:
            with torch.no_grad():
                labels = model(images).argmax(dim=1)
        each = (-1,) + (1,) * (images.ndim - 1)
        start = torch.atanh(images.clamp(_INSET, 1 - _INSET) * 2 - 1)
        best, least = torch.full_like(images, torch.nan), images.new_full((len(images),), torch.inf)
        constant, low, high = torch.ones_like(least), torch.zeros_like(least), least.clone()
        for _ in range(self.rounds):
            position, succeeded = start.clone(), torch.zeros_like(labels, dtype=torch.bool)
            optimiser = torch.optim.Adam([position], lr=self.learning_rate)
            for _ in range(self.steps):
                squashed = position.tanh()
                smooth = (squashed + 1) / 2
                candidate = to_levels(smooth).to(smooth) / 255 if self.rounded else smooth
                slope, logits = input_gradient(model, candidate, labels, _margin)
                distance = (candidate - images).square().flatten(1).sum(dim=1)
                fooled = logits.argmax(dim=1) != labels
                better = fooled & (distance < least)
                best[better], least[better] = candidate[better], distance[better]
                succeeded |= fooled
                by_pixel = 2 * (smooth - images) + constant.view(each) * slope
                position.grad = torch.mul(
                    by_pixel, (1 - squashed.square()) / 2, out=torch.empty_like(position)
                )
                optimiser.step()
            low, high = low.where(succeeded, constant), constant.where(succeeded, high)
            constant = torch.where(high.isinf(), constant * 10, (low + high) / 2)
        return best
