"""Which images of a batch stay rightly classified under attack, and how far it has to go."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitexp.attacks.base import LOSSES, Attack, BudgetedAttack, Model, image_seeds, l2_norms
from bitexp.attacks.linf import FGSM, sign_step
from bitexp.data.scaling import to_levels, unit_range
from bitexp.errors import InputError, unknown


class Outcomes(NamedTuple):
    """A row for each image.

    ``survived`` has a column for each epsilon: whether the image is right both before and after.
    ``unmoved`` marks those with no gradient, which only look robust.
    """

    prediction: np.ndarray
    survived: np.ndarray
    unmoved: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        """The images of all the parts, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def accuracies(self) -> np.ndarray:
        """The accuracy at each epsilon."""
        return self.survived.mean(axis=0)


class Distances(NamedTuple):
    """A row for each image.

    ``l2`` is how far an attack went to fool the model: infinite if it failed, and NaN if the image
    was wrongly classified to begin with.
    """

    prediction: np.ndarray
    l2: np.ndarray


def fgsm_outcomes(
    model: Model,
    pixels: Tensor,
    labels: np.ndarray,
    epsilons: Sequence[float],
    *,
    loss: str = "cross_entropy",
) -> Outcomes:
    """FGSM at every epsilon, from one gradient."""
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    images = unit_range(pixels.to(model.device))
    gradient, logits = model.gradient(images, torch.tensor(labels), LOSSES[loss])
    signs, moved = gradient.sign_(), torch.empty_like(images)
    outputs = [
        model.logits(sign_step(images, signs, size, out=moved), scratch=True) if size else logits
        for size in [0, *epsilons]
    ]
    predictions = torch.stack(outputs).cpu().float().numpy().argmax(axis=2).T
    right = predictions == labels[:, None]
    unmoved = signs.flatten(1).norm(dim=1) == 0
    return Outcomes(predictions[:, 0], right[:, 1:] & right[:, :1], unmoved.cpu().numpy())


def attack_outcomes(
    attack: BudgetedAttack,
    model: Model,
    pixels: Tensor,
    labels: np.ndarray,
    epsilons: Sequence[float],
    *,
    seed: int,
    unbroken: np.ndarray | None = None,
) -> Outcomes:
    """The attack at every epsilon in place of its own, with nothing rounded.

    A fooled image counts as fooled at every larger epsilon, except under FGSM's single step.
    ``unbroken`` is another attack's ``survived``: what that one has fooled is not attacked again.
    """
    if isinstance(attack, FGSM):
        return fgsm_outcomes(model, pixels, labels, epsilons)
    images = unit_range(pixels.to(model.device))
    truth = torch.tensor(labels, device=model.device)
    prediction = model.logits(images).argmax(dim=1).cpu().numpy()
    standing = np.flatnonzero(prediction == labels)
    survived = np.zeros((len(images), len(epsilons)), bool)
    for index in np.argsort(epsilons):
        if unbroken is not None:
            standing = standing[unbroken[standing, index]]
        if epsilons[index] and len(standing):
            left = images[standing]
            kept = replace(attack, epsilon=epsilons[index]).withstanding(
                model, left, truth[standing], image_seeds(left, seed, "attack")
            )
            standing = standing[kept.cpu().numpy()]
        survived[standing, index] = True
    return Outcomes(prediction, survived, np.zeros(len(images), bool))


def attack_distances(
    attack: Attack, model: Model, pixels: Tensor, labels: np.ndarray, *, seed: int
) -> Distances:
    """An attack with no budget, on the rightly classified images.

    It starts from the nearest 8-bit image, so that rounding adds nothing to the distance.
    """
    prediction = model.logits(unit_range(pixels)).argmax(dim=1).cpu().numpy()
    right, distances = prediction == labels, np.full(len(pixels), np.nan)
    if right.any():
        images = unit_range(to_levels(pixels[right]).to(model.device))
        truth = torch.tensor(labels[right], device=model.device)
        moved = attack.perturb(model, images, truth, image_seeds(images, seed, "attack"))
        lengths = l2_norms(moved - images)
        fooled = lengths.isfinite() & (model.logits(moved.nan_to_num()).argmax(dim=1) != truth)
        distances[right] = lengths.where(fooled, torch.inf).cpu().numpy()
    return Distances(prediction, distances)


def checked_epsilons(epsilons: Any) -> list[float]:
    """One epsilon or several, as a list."""
    sizes = np.ravel(epsilons).astype(float).tolist()
    if not all(0 <= size <= 1 for size in sizes):
        raise InputError("epsilons are shares of the pixel range, from 0 to 1: write 8/255, not 8")
    return sizes
