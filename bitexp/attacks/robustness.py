"""Accuracy under attack, with nothing rounded. An image counts if it is right before and after."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.attacks.base import cross_entropy, input_gradient, minus_output
from bitexp.attacks.linf import PGD, sign_step
from bitexp.borrow import as_input, as_tensor, batches, class_indices, evaluating, logits_of
from bitexp.errors import InputError, unknown

LOSSES = {"cross_entropy": cross_entropy, "output": minus_output}


@dataclass(frozen=True)
class Curve:
    """``zero_gradient`` is the share of images that FGSM cannot move, and that only look robust."""

    accuracies: np.ndarray
    zero_gradient: float


def fgsm_curve(
    model: nn.Module, images: Any, labels: Any, epsilons: Sequence[float], loss: str
) -> Curve:
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    sizes, right, unmoved = _checked(epsilons), np.zeros(np.size(epsilons)), 0
    with evaluating(model), torch.no_grad():
        for _, batch, truth in _labelled_batches(model, images, labels):
            gradient, logits = input_gradient(model, batch, truth, LOSSES[loss])
            flat = gradient.flatten(1)
            unmoved += int(((flat.amax(dim=1) == 0) & (flat.amin(dim=1) == 0)).sum())
            signs, moved = gradient.sign_(), torch.empty_like(batch)
            outputs = [
                model(sign_step(batch, signs, size, out=moved)) if size else logits
                for size in [0, *sizes]
            ]
            correct = (
                torch.stack(outputs).cpu().float().numpy().argmax(axis=2) == truth.cpu().numpy()
            )
            right += (correct[1:] & correct[0]).sum(axis=1)
    return Curve(right / len(images), unmoved / len(images))


def fgsm_accuracy(
    model: nn.Module,
    images: Any,
    labels: Any,
    epsilons: Sequence[float],
    *,
    loss: str = "cross_entropy",
) -> np.ndarray:
    """The accuracy under FGSM at each epsilon, from one gradient.

    Pixels are floats in [0, 1] or 8-bit. ``loss="output"`` is the dropout paper's: minus the true
    class's output.
    """
    return fgsm_curve(model, images, labels, epsilons, loss).accuracies


def pgd_accuracy(
    model: nn.Module, images: Any, labels: Any, epsilons: Sequence[float], *, seed: int = 0
) -> np.ndarray:
    """The accuracy under ten steps of PGD at each epsilon. Masked gradients flatter it less."""
    sizes, right = _checked(epsilons), np.zeros(np.size(epsilons))
    with evaluating(model), torch.no_grad():
        for span, batch, truth in _labelled_batches(model, images, labels):
            correct = model(batch).argmax(dim=1) == truth
            seeds = [seed * 2**32 + span.start + i for i in correct.nonzero()[:, 0].tolist()]
            for index, size in enumerate(sizes if seeds else []):
                moved = PGD(size).perturb(model, batch[correct], truth[correct], seeds)
                right[index] += int((model(moved).argmax(dim=1) == truth[correct]).sum())
    return right / len(images)


def _checked(epsilons: Sequence[float]) -> list[float]:
    sizes = np.ravel(epsilons).astype(float).tolist()
    if not all(0 <= size <= 1 for size in sizes):
        raise InputError("epsilons are shares of the pixel range, from 0 to 1: write 8/255, not 8")
    return sizes


def _labelled_batches(
    model: nn.Module, images: Any, labels: Any
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    pixels = as_tensor(images)
    truth = class_indices(labels, len(pixels), logits_of(model, pixels[:2]).shape[1])
    for span in batches(model, pixels):
        batch = as_input(model, pixels[span])
        low, high = batch.aminmax()
        if not (low >= 0 and high <= 1):
            raise InputError(
                f"pixels must lie in [0, 1], got {low:.3g} to {high:.3g}; "
                "normalise inside the model, so that the attack can clip"
            )
        yield span, batch, truth[span].to(batch.device)
