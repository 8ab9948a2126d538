"""Each image's exact second derivatives of the cross-entropy, by the outputs of linear layers.

The Hessian by a layer's outputs is a sum of terms J' A J, one for the softmax and one for each
activation that bends. A is the term's own curvature and J the Jacobian that leads to it. Only the
diagonal is wanted, so J is formed for each image only where it spans two linear layers or more.

Probabilities and slopes are float64, because a confident network's are beyond float32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bitexp.errors import InputError


class Linear(NamedTuple):
    """A fully connected layer's parameters, as ``nn.Linear`` holds them."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, values: Tensor) -> Tensor:
        """The layer's outputs."""
        return functional.linear(values, *self)


Step = Linear | Callable[[Tensor], Tensor]


class Derivatives(NamedTuple):
    """For each linear layer, ``[image, unit]``: its inputs and the Hessian diagonal by its outputs.

    ``logits`` are the outputs of the last step.
    """

    inputs: list[Tensor]
    diagonals: list[Tensor]
    logits: Tensor


class _Slopes(NamedTuple):
    """An activation's derivatives. ``second`` is None where it is straight throughout."""

    first: Tensor
    second: Tensor | None


class _Term:
    """One J' A J on its way backwards, with J = diag(rows) @ matrix @ diag(columns).

    ``matrix`` is None before the first linear layer, then that layer's weight, and after that
    one matrix for each image.
    """

    def __init__(self, curvature: Tensor) -> None:
        self.curvature = curvature
        self.rows = self.columns = curvature.new_ones(1, 1)
        self.matrix: Tensor | None = None

    def pass_activation(self, slopes: Tensor) -> None:
        if self.matrix is None:
            self.rows = self.rows * slopes
        else:
            self.columns = self.columns * slopes

    def pass_linear(self, weight: Tensor) -> None:
        if self.matrix is None:
            self.matrix = weight
        else:
            self.matrix = (self.matrix * self.columns[:, None].to(weight.dtype)) @ weight
            self.columns = self.columns.new_ones(1, 1)

    def diagonal(self) -> Tensor:
        if self.matrix is None:
            return self.curvature * self.rows.square()
        return self._through(self.matrix.double()) * self.columns.square()

    def _through(self, matrix: Tensor) -> Tensor:
        return _weighted_rows(self.curvature * self.rows.square(), matrix.square())


class _SoftmaxTerm(_Term):
    """A = diag(p) - p p', so the diagonal of J' A J is the variance under p of each column of J.

    The likeliest class is kept apart from the others, since 1 - p would lose all of its digits.
    """

    def __init__(self, probabilities: Tensor) -> None:
        self.top = probabilities.argmax(dim=1, keepdim=True)
        self.others = probabilities.scatter(1, self.top, 0.0)
        self.doubt = self.others.sum(dim=1, keepdim=True)
        super().__init__(probabilities * (1 - probabilities).scatter(1, self.top, self.doubt))

    def _through(self, matrix: Tensor) -> Tensor:
        rows, images = self.rows.expand_as(self.others), torch.arange(len(self.top))
        top_row = matrix.expand(len(images), -1, -1)[images, self.top[:, 0]]
        centre = rows.gather(1, self.top) * top_row
        first = _weighted_rows(self.others * rows, matrix)
        second = _weighted_rows(self.others * rows.square(), matrix.square())
        # Moments about the likeliest class's entry are as small as the doubt, so nothing cancels.
        mean = first - self.doubt * centre
        mean_square = second - centre * (first + mean)
        return mean_square - mean.square()


def _weighted_rows(weights: Tensor, matrix: Tensor) -> Tensor:
    """Each image's weighted sum of the rows of a matrix, which is shared or its own."""
    return (weights[:, None] @ matrix)[:, 0]


def second_derivatives(steps: Sequence[Step], inputs: Tensor, labels: Tensor) -> Derivatives:
    """The derivatives of each image's own loss. ``steps`` starts with a linear layer."""
    layer_inputs, passed, logits = _forward(steps, inputs)
    probabilities = logits.softmax(dim=1)
    gradient = probabilities.scatter(1, labels[:, None], 0.0)
    gradient = gradient.scatter(1, labels[:, None], -gradient.sum(dim=1, keepdim=True))
    terms: list[_Term] = [_SoftmaxTerm(probabilities)]
    diagonals: list[Tensor] = []
    for step in reversed(passed):
        if isinstance(step, _Slopes):
            for term in terms:
                term.pass_activation(step.first)
            if step.second is not None:
                terms.append(_Term(gradient * step.second))
            gradient = gradient * step.first
            continue
        diagonals.insert(0, sum((term.diagonal() for term in terms[1:]), terms[0].diagonal()))
        if len(diagonals) < len(layer_inputs):
            gradient = gradient @ step.weight.double()
            for term in terms:
                term.pass_linear(step.weight)
    return Derivatives(layer_inputs, diagonals, logits)


def _forward(
    steps: Sequence[Step], values: Tensor
) -> tuple[list[Tensor], list[Linear | _Slopes], Tensor]:
    """The linear layers' inputs, the steps with slopes in place of activations, and the logits."""
    layer_inputs: list[Tensor] = []
    passed: list[Linear | _Slopes] = []
    for step in steps:
        if isinstance(step, Linear):
            layer_inputs.append(values.to(step.weight.dtype))
            values = step(layer_inputs[-1]).double()
            require_finite(values)
            passed.append(step)
        else:
            values, slopes = _differentiate(step, values)
            passed.append(slopes)
    return layer_inputs, passed, values


def require_finite(values: Tensor) -> None:
    """Raises ``InputError`` unless all of these float64 values are finite."""
    if not values.sum().isfinite():
        raise InputError("H_c met NaN or infinity in the last layers' inputs, weights or outputs")


def _differentiate(
    activation: Callable[[Tensor], Tensor], values: Tensor
) -> tuple[Tensor, _Slopes]:
    with torch.inference_mode(False), torch.enable_grad():
        inputs = values.clone().requires_grad_()
        outputs = activation(inputs.clone())
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        curvature = None
        if slope.requires_grad:
            (curvature,) = torch.autograd.grad(slope.sum(), inputs, allow_unused=True)
    bends = curvature is not None and bool(curvature.any())
    return outputs.detach(), _Slopes(slope.detach(), curvature if bends else None)
