"""The L2 attack of Carlini and Wagner (2017)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitexp.attacks.base import Model, by_image, labels_to_leave, margin
from bitexp.attacks.search import IterativeAttack, Search, misleads
from bitexp.data.scaling import to_levels

# Black and white start this far inside the box: near enough to round back to themselves, far
# enough that tanh is not flat and they can move.
_INSET = 0.4 / 255
# A round ended on its way if the squared distance grew by this much in its second half. Steady
# travel gives 4, and rest gives 1.
_STILL_MOVING = 1.3
# After a failed round c grows by the first, or by the second if longer steps do part of the work.
_CONSTANT_GROWTH, _SHARED_GROWTH = 10.0, 3.0
# In tanh space. Longer steps throw pixels from black to white before the model can answer.
_LONGEST_STEP = 0.3


@dataclass(frozen=True)
class CarliniWagner(IterativeAttack):
    """Minimises squared distance + c * margin in tanh space, searching for each image's c.

    Adam moves a pixel by about ``learning_rate`` a step whatever c is, which in a short round is
    too little to lift it from black or white. So an image that is still on its way when a round
    fails has its step multiplied by ``step_growth``; 1 gives the paper's fixed step.

    With ``rounded``, the model sees each candidate as 8-bit pixels and the gradient passes straight
    through the rounding, so only candidates that succeed as real images are kept.
    """

    rounds: int = 3
    steps: int = 50
    learning_rate: float = 0.01
    rounded: bool = True
    step_growth: float = 10.0

    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The nearest candidate of any round that fooled the model, or NaN where none did."""
        labels, search = labels_to_leave(model, images, labels), self.search_on(model)
        start = torch.atanh(images.clamp(_INSET, 1 - _INSET) * 2 - 1)
        best, least = torch.full_like(images, torch.nan), images.new_full((len(images),), torch.inf)
        constant, low, high = torch.ones_like(least), torch.zeros_like(least), least.clone()
        stride = torch.ones_like(least)
        longest_stride = max(1.0, _LONGEST_STEP / self.learning_rate)
        for _ in range(self.rounds):
            position, succeeded = start.clone(), torch.zeros_like(labels, dtype=torch.bool)
            fooled = succeeded.clone()
            optimiser = torch.optim.Adam([position], lr=self.learning_rate)
            for step in range(self.steps):
                # Adam has one step size for the batch, so each image's whole path is stretched.
                squashed = torch.lerp(start, position, by_image(stride, images)).tanh()
                smooth = (squashed + 1) / 2
                candidate = to_levels(smooth).to(smooth) / 255 if self.rounded else smooth
                distance = (candidate - images).square().flatten(1).sum(dim=1)
                if step == self.steps // 2:
                    halfway = distance
                slope, fooled = _tried(search, candidate, labels, fooled, distance < least)
                better = fooled & (distance < least)
                best[better], least[better] = candidate[better], distance[better]
                succeeded |= fooled
                by_pixel = 2 * (smooth - images) + by_image(constant, images) * slope
                position.grad = torch.mul(
                    by_pixel, (1 - squashed.square()) / 2, out=torch.empty_like(position)
                )
                optimiser.step()
            low, high = low.where(succeeded, constant), constant.where(succeeded, high)
            never_fooled = high.isinf()
            longer = (stride * self.step_growth).clamp(max=longest_stride)
            hurried = never_fooled & (distance > _STILL_MOVING * halfway) & (longer > stride)
            stride = torch.where(hurried, longer, stride)
            growth = torch.where(hurried, _SHARED_GROWTH, _CONSTANT_GROWTH)
            constant = torch.where(never_fooled, constant * growth, (low + high) / 2)
        return best


def _tried(
    search: Search, candidates: Tensor, labels: Tensor, were_fooling: Tensor, are_nearer: Tensor
) -> tuple[Tensor, Tensor]:
    """The slope of the margin, which is zero past the boundary, and which candidates are past it.

    One that was past it at the last step mostly still is, and then needs no backward pass.
    """
    slope, fools = torch.zeros_like(candidates), torch.zeros_like(were_fooling)
    judged = were_fooling & (are_nearer | (search.guide is search.judge))
    for model, rows in ((search.judge, judged), (search.guide, were_fooling & ~judged)):
        fools[rows] = misleads(model, candidates, labels, rows)
    if (rest := ~fools).any():
        slope[rest], logits = search.guide.gradient(candidates[rest], labels[rest], margin)
        are_new = ~were_fooling[rest]
        counts = are_new & are_nearer[rest]
        fools[rest] = are_new & search.fools(candidates[rest], labels[rest], logits, counts)
    return slope.masked_fill_(by_image(fools, slope), 0), fools
