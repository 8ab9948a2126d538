"""Decoupled direction and norm (Rony et al. 2019): the nearest fooling image in L2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitexp.attacks.base import (
    Model,
    by_image,
    l2_norms,
    log_odds_against,
    margin,
    uniform_noise,
)
from bitexp.attacks.search import IterativeAttack

# Each of these falls from its first value to its second along a cosine: the step as a share of
# the radius, and the share by which the radius grows or shrinks.
_STEP_SHARES, _RADIUS_CHANGES = (0.6, 0.1), (0.2, 0.02)
# Until an image is fooled its radius grows by the distance that seems left, within these factors.
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 3.0
# A flat start would put the boundary far too far away, so the first radius is at most this much
# for each pixel, as a root mean square.
_LARGEST_START = 0.03
# Clipping and rounding change a perturbation's length. The stretch that restores it is searched
# for between these powers of two.
_STRETCH_POWERS, _BISECTIONS = (-1.0, 7.0), 10


@dataclass(frozen=True)
class DDN(IterativeAttack):
    """Steps along the gradient on a sphere, which shrinks if the image fools and grows if not.

    The paper's radius starts at 1 and moves by 5% a step, which takes hundreds of steps. Here it
    starts at the distance to the boundary of the linearised model, and steps are shares of it, so
    that few serve images of any size. Every candidate is an 8-bit image.
    """

    steps: int = 20

    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The nearest candidate that fooled the model, or NaN where none did."""
        levels = (images * 255).round()
        gradient, logits = model.gradient(levels / 255, labels, log_odds_against)
        labels = logits.argmax(dim=1) if labels is None else labels
        fools = logits.argmax(dim=1) != labels
        best = torch.where(by_image(fools, images), levels / 255, torch.nan)
        least = torch.where(fools, 0, torch.inf).to(images)
        candidate, shift, radius = levels / 255, torch.zeros_like(images), torch.zeros_like(least)
        diagonal, search = math.sqrt(images[0].numel()), self.search_on(model)
        for step in range(self.steps):
            slope = _within_box(gradient, candidate)
            steepness = l2_norms(slope)
            lead = margin(logits.to(images), labels).clamp(min=0)
            remaining = (lead / steepness).nan_to_num(torch.inf)
            if step == 0:
                radius = remaining.clamp(1 / 255, _LARGEST_START * diagonal)
            else:
                change = self._annealed(_RADIUS_CHANGES, step)
                searching = radius * (1 + remaining / radius).clamp(_LEAST_GROWTH, _MOST_GROWTH)
                refining = torch.where(fools, radius * (1 - change), radius * (1 + change))
                radius = torch.where(least.isinf(), searching, refining).clamp(max=diagonal)
            if (is_flat := steepness == 0).any():
                draws = uniform_noise(images, [seed + step for seed in seeds]).to(images)
                slope = torch.where(by_image(is_flat, images), draws, slope)
            shift = shift + _with_length(slope, radius * self._annealed(_STEP_SHARES, step))
            shift = _with_length(shift, radius)
            candidate = _rounded_at(radius, levels, shift)
            distance = l2_norms(candidate - images)
            if step + 1 < self.steps:
                gradient, logits = search.guide.gradient(candidate, labels, log_odds_against)
                fools = search.fools(candidate, labels, logits, distance < least)
            else:
                fools = model.logits(candidate).argmax(dim=1) != labels
            nearer = fools & (distance < least)
            best[nearer], least[nearer] = candidate[nearer], distance[nearer]
            shift = (images + shift).clamp(0, 1) - images
        return best

    def _annealed(self, ends: tuple[float, float], step: int) -> float:
        first, last = ends
        return last + (first - last) * (1 + math.cos(math.pi * step / self.steps)) / 2


def _within_box(gradient: Tensor, images: Tensor) -> Tensor:
    """The gradient without the parts that would push black or white out of range."""
    is_blocked = ((images <= 0) & (gradient < 0)) | ((images >= 1) & (gradient > 0))
    return gradient.masked_fill(is_blocked, 0)


def _with_length(vectors: Tensor, lengths: Tensor) -> Tensor:
    directions = (vectors / by_image(l2_norms(vectors), vectors)).nan_to_num()
    return directions * by_image(lengths, vectors)


def _rounded_at(radius: Tensor, levels: Tensor, shift: Tensor) -> Tensor:
    """The 8-bit image along the shift that lies at the radius.

    On a photograph the shift is a fraction of a grey level a pixel, which plain rounding erases.
    """

    def moved(power: Tensor) -> Tensor:
        return (shift * by_image(255 * 2**power, shift)).round_().add_(levels).clamp_(0, 255)

    low, high = (torch.full_like(radius, power) for power in _STRETCH_POWERS)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_short = l2_norms(moved(middle).sub_(levels)) < 255 * radius
        low, high = middle.where(is_short, low), high.where(is_short, middle)
    return moved(high) / 255
