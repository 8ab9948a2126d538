"""Which images of a batch stay rightly classified under attack, with nothing rounded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitexp.attacks.base import LOSSES, Model, image_seeds
from bitexp.attacks.linf import PGD, sign_step
from bitexp.data.scaling import unit_range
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
    flat = signs.flatten(1)
    unmoved = (flat.amax(dim=1) == 0) & (flat.amin(dim=1) == 0)
    return Outcomes(predictions[:, 0], right[:, 1:] & right[:, :1], unmoved.cpu().numpy())


def pgd_outcomes(
    model: Model, pixels: Tensor, labels: np.ndarray, epsilons: Sequence[float], *, seed: int
) -> Outcomes:
    """Ten steps of PGD at every epsilon.

    An image that any step fools counts as fooled, at that epsilon and at every larger one.
    """
    images = unit_range(pixels.to(model.device))
    truth = torch.tensor(labels, device=model.device)
    prediction = model.logits(images).argmax(dim=1).cpu().numpy()
    seeds = np.array(image_seeds(pixels, seed, "attack"))
    standing = np.flatnonzero(prediction == labels)
    survived = np.zeros((len(images), len(epsilons)), bool)
    for index in np.argsort(epsilons):
        if epsilons[index] and len(standing):
            attack = PGD(epsilons[index])
            kept = attack.withstanding(
                model, images[standing], truth[standing], seeds[standing].tolist()
            )
            standing = standing[kept.cpu().numpy()]
        survived[standing, index] = True
    return Outcomes(prediction, survived, np.zeros(len(images), bool))


def checked_epsilons(epsilons: Any) -> list[float]:
    """One epsilon or several, as a list."""
    sizes = np.ravel(epsilons).astype(float).tolist()
    if not all(0 <= size <= 1 for size in sizes):
        raise InputError("epsilons are shares of the pixel range, from 0 to 1: write 8/255, not 8")
    return sizes
