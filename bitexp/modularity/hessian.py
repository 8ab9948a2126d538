"""The exact Hessian diagonal of the cross-entropy, for linear layers and elementwise activations.

Each image's Hessian by a layer's outputs goes backwards as a sum of weighted outer products. A
weight's entry is its unit's diagonal entry times its input squared.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitexp.errors import NotApplicableError
from bitexp.threads import spans

_WORKING_VALUES = 2**24


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, values: Tensor) -> Tensor:
        return functional.linear(values, *self)


Step = Linear | Callable[[Tensor], Tensor]


def class_diagonals(steps: Sequence[Step], inputs: Tensor, labels: Tensor) -> Tensor:
    """``[class, parameter]``: the diagonal of each present class's mean loss.

    ``steps`` starts with a linear layer. Parameters run layer by layer, weights before biases.
    """
    classes, sizes = labels.unique(return_counts=True)
    order = labels.argsort(stable=True)
    widths = [len(step.weight) for step in steps if isinstance(step, Linear)]
    parameters = sum(p.numel() for s in steps if isinstance(s, Linear) for p in s if p is not None)
    diagonals = inputs.new_zeros(len(classes), parameters)
    row_of = torch.repeat_interleave(sizes)
    for span in spans(len(order), max(1, _WORKING_VALUES // (sum(widths) * max(widths)))):
        layers = _unit_diagonals(steps, inputs[order[span]], labels[order[span]])
        rows, counts = row_of[span].unique_consecutive(return_counts=True)
        start = 0
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            parts, own = [], slice(start, start + count)
            for layer, units, squares in layers:
                parts.append((units[own].T @ squares[own]).flatten())
                if layer.bias is not None:
                    parts.append(units[own].sum(dim=0))
            diagonals[row] += torch.cat(parts)
            start += count
    return diagonals.div_(sizes[:, None])


def _unit_diagonals(
    steps: Sequence[Step], values: Tensor, labels: Tensor
) -> list[tuple[Linear, Tensor, Tensor]]:
    """For each linear layer: each image's second derivatives by its outputs, and squared inputs."""
    saved: list[tuple[Tensor, Tensor | None]] = []
    for step in steps:
        if isinstance(step, Linear):
            saved.append((values.square(), None))
            values = step(values)
        else:
            values, slope, curvature = _differentiate(step, values)
            saved.append((slope, curvature))
    weights = values.softmax(dim=1)
    identity = torch.eye(weights.shape[1], dtype=values.dtype, device=values.device)
    gradient, factors = weights - identity[labels], identity - weights[:, None]
    # Curvature met since the last linear layer. It stays a plain diagonal until the next one.
    diagonal = None
    layers = []
    for index in reversed(range(len(steps))):
        step, (kept, curvature) = steps[index], saved[index]
        if not isinstance(step, Linear):
            diagonal = None if diagonal is None else diagonal * kept.square()
            if curvature is not None:
                diagonal = gradient * curvature + (0 if diagonal is None else diagonal)
            gradient, factors = gradient * kept, factors.mul_(kept[:, None])
            continue
        units = (weights[:, None] @ factors.square())[:, 0]
        layers.append((step, units if diagonal is None else units + diagonal, kept))
        if index:
            gradient, factors = gradient @ step.weight, factors @ step.weight
            if diagonal is not None:
                factors = torch.cat([factors, step.weight.expand(len(factors), -1, -1)], dim=1)
                weights, diagonal = torch.cat([weights, diagonal], dim=1), None
    return layers[::-1]


def _differentiate(
    activation: Callable[[Tensor], Tensor], values: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    with torch.inference_mode(False), torch.enable_grad():
        inputs = values.clone().requires_grad_()
        outputs = activation(inputs.clone())
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        curvature = None
        if slope.requires_grad:
            (curvature,) = torch.autograd.grad(slope.sum(), inputs, allow_unused=True)
    bends = curvature is not None and bool(curvature.any())
    return outputs.detach(), slope.detach(), curvature if bends else None


def class_correlations(diagonals: Tensor) -> np.ndarray:
    """The Pearson correlations of the classes' diagonals."""
    if len(diagonals) < 2:
        raise NotApplicableError("H_c needs images of at least two classes")
    matrix = torch.corrcoef(diagonals.cpu().double()).numpy()
    if not np.isfinite(matrix).all():
        raise NotApplicableError("H_c is undefined: a class's Hessian diagonal is constant")
    return matrix


def mean_correlation(matrix: np.ndarray) -> float:
    """H_c: the mean over class pairs."""
    return float(matrix[np.triu_indices(len(matrix), 1)].mean())
