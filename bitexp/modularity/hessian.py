"""H_c: how far the classes' Hessian diagonals of the cross-entropy agree (Sardar et al. 2023).

It is exact for linear layers and elementwise activations. A weight's entry is its unit's second
derivative times its input squared, so ``curvature`` finds the first and ``covariance`` compares
the classes from these two factors.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bitexp.errors import NotApplicableError
from bitexp.modularity.collapse import refuse_collapsed
from bitexp.modularity.covariance import Factors, class_covariances
from bitexp.modularity.curvature import Linear, Step, require_finite, second_derivatives
from bitexp.threads import spans

__all__ = ["Linear", "Step", "class_correlations", "mean_correlation"]

_WORKING_VALUES = 2**19
# A diagonal whose deviation is this small a share of its mean differs only by rounding.
_CONSTANT = 1e-6


@torch.no_grad()
def class_correlations(steps: Sequence[Step], inputs: Tensor, labels: Tensor) -> np.ndarray:
    """``[class, class]``: Pearson correlations of the Hessian diagonals of each class's mean loss.

    ``steps`` starts with a linear layer, which takes ``inputs``; ``labels`` are output positions,
    and rows follow those that are present, sorted. Memory grows with images x units, never with
    classes x parameters.

    Raises ``NotApplicableError`` for one class or a collapsed network, and ``InputError`` for
    values that are not finite.
    """
    classes, members = labels.unique(return_inverse=True)
    if len(classes) < 2:
        raise NotApplicableError("H_c needs images of at least two classes")
    # Apple's GPUs have no float64, and half precision is too coarse for the sums.
    device = torch.device("cpu") if inputs.is_mps else inputs.device
    inputs = inputs.to(device, torch.promote_types(inputs.dtype, torch.float32))
    steps = [_moved_to(step, inputs) for step in steps]
    labels, members = labels.to(device), members.to(device)

    covariances, means = class_covariances(_factors(steps, inputs, labels, members), members)
    require_finite(covariances)
    deviations = covariances.diagonal().clamp(min=0).sqrt()
    if (deviations <= _CONSTANT * means.abs()).any():
        raise NotApplicableError(
            "H_c is undefined: a class's Hessian diagonal is constant, as when the outputs are "
            "fully saturated"
        )
    return (covariances / deviations.outer(deviations)).clamp(-1, 1).cpu().numpy()


def mean_correlation(matrix: np.ndarray) -> float:
    """H_c: the mean over class pairs."""
    return float(matrix[np.triu_indices(len(matrix), 1)].mean())


def _moved_to(step: Step, like: Tensor) -> Step:
    if not isinstance(step, Linear):
        return step
    return Linear(step.weight.to(like), None if step.bias is None else step.bias.to(like))


def _factors(
    steps: Sequence[Step], inputs: Tensor, labels: Tensor, members: Tensor
) -> list[Factors]:
    """The factors of every linear layer, with each class on a scale of its own.

    A correlation ignores that scale, and it keeps a confident class within float32's range.
    """
    layers, count = [step for step in steps if isinstance(step, Linear)], len(inputs)
    widths = [len(layer.weight) for layer in layers]
    units = inputs.new_empty(count, sum(widths))
    hidden = [inputs.new_empty(count, width) for width in widths[:-1]]
    peaks = inputs.new_empty(count, dtype=torch.float64)
    jacobian_values = sum(widths[2:]) * max(widths)
    chunks = spans(count, max(1, _WORKING_VALUES // (sum(widths) + jacobian_values)))
    # Made beforehand: small results kept between the chunks would fragment the heap.
    logit_ranges = inputs.new_empty(len(chunks), 2, widths[-1])
    for span, logit_range in zip(chunks, logit_ranges, strict=True):
        found = second_derivatives(steps, inputs[span], labels[span])
        diagonals = torch.cat(found.diagonals, dim=1)
        peaks[span] = diagonals.abs().amax(dim=1).clamp(min=torch.finfo(torch.float64).tiny)
        units[span] = diagonals / peaks[span, None]
        for whole, part in zip(hidden, found.inputs[1:], strict=True):
            whole[span] = part
        logit_range[0], logit_range[1] = found.logits.amin(dim=0), found.logits.amax(dim=0)
    require_finite(peaks)
    refuse_collapsed(inputs, "the last layers' inputs")
    for values in hidden:
        refuse_collapsed(values, "the hidden values")
    refuse_collapsed(logit_ranges.flatten(0, 1), "the outputs")

    class_peaks = torch.zeros_like(peaks).scatter_reduce_(0, members, peaks, "amax")
    units *= (peaks / class_peaks[members])[:, None].to(units.dtype)
    # Products of smaller values would be denormal, which is slow.
    torch.hardshrink(units, torch.finfo(units.dtype).tiny ** 0.5, out=units)

    has_bias = [layer.bias is not None for layer in layers]
    return list(map(Factors, units.split(widths, dim=1), [inputs, *hidden], has_bias))
