"""The covariances of the classes' Hessian diagonals, without ever holding those diagonals.

A class's diagonal over a weight matrix is the sum over its images of ``outer(units, inputs ** 2)``,
and over a bias the sum of ``units``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitexp.threads import spans

_WORKING_VALUES = 2**23
_PAIRED_IMAGES = 1024


class Factors(NamedTuple):
    """A layer's ``[image, output]`` second derivatives and its ``[image, input]`` inputs."""

    units: Tensor
    inputs: Tensor
    has_bias: bool

    @property
    def parameters(self) -> int:
        """How many weights the layer has, biases aside."""
        return self.units.shape[1] * self.inputs.shape[1]


def class_covariances(matrices: Sequence[Factors], members: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' float64 covariances and means, over the parameters of all the layers.

    ``members`` gives each image's class, numbered from 0 with none left out.
    """
    images, classes = len(members), int(members.max()) + 1
    biases = _bias_diagonals(matrices, members, classes)
    parameters = biases.shape[1] + sum(matrix.parameters for matrix in matrices)
    totals = [_class_totals(matrix, members, classes) for matrix in matrices]
    means = sum(totals, biases.sum(dim=1)) / parameters
    biases -= means[:, None]
    products = biases @ biases.T
    for matrix, total in zip(matrices, totals, strict=True):
        cost_by_images = images**2 * (matrix.units.shape[1] + matrix.inputs.shape[1])
        cost_by_parameters = (images + classes**2) * matrix.parameters
        if cost_by_images < cost_by_parameters:
            products += _products_by_images(matrix, members, classes)
            products += matrix.parameters * means.outer(means)
            products -= total.outer(means) + means.outer(total)
        else:
            products += _centred_products_by_parameters(matrix, members, means)
    return products / parameters, means


def _bias_diagonals(matrices: Sequence[Factors], members: Tensor, classes: int) -> Tensor:
    """``[class, bias]``, which is small enough to hold whole."""
    parts = [matrices[0].units.new_empty(classes, 0)]
    for units, _, has_bias in matrices:
        if has_bias:
            parts.append(units.new_zeros(classes, units.shape[1]).index_add_(0, members, units))
    return torch.cat(parts, dim=1).double()


def _class_totals(matrix: Factors, members: Tensor, classes: int) -> Tensor:
    input_squares = torch.linalg.vector_norm(matrix.inputs, dim=1).double().square()
    of_images = matrix.units.sum(dim=1) * input_squares
    return of_images.new_zeros(classes).index_add_(0, members, of_images)


def _centred_products_by_parameters(matrix: Factors, members: Tensor, means: Tensor) -> Tensor:
    """Forms every class's diagonal for one tile of the weight matrix at a time."""
    classes, order = len(means), members.argsort(stable=True)
    sizes = members.bincount().tolist()
    side = max(1, min(math.isqrt(_WORKING_VALUES // classes), _WORKING_VALUES // len(members)))
    products = means.new_zeros(classes, classes)
    for columns in spans(matrix.inputs.shape[1], side):
        squares = matrix.inputs[:, columns].index_select(0, order).square_()
        for rows in spans(matrix.units.shape[1], side):
            units = matrix.units[:, rows].index_select(0, order)
            tiles = units.new_empty(classes, units.shape[1], squares.shape[1])
            by_class = zip(units.T.split(sizes, dim=1), squares.split(sizes), tiles, strict=True)
            for own_units, own_squares, tile in by_class:
                torch.mm(own_units, own_squares, out=tile)
            centred = tiles.flatten(1).sub_(means[:, None].to(tiles.dtype))
            products += centred @ centred.T
    return products


def _products_by_images(matrix: Factors, members: Tensor, classes: int) -> Tensor:
    """Sums over pairs of images: two outer products' inner product is that of their factors.

    It is float64, because the means are taken off only afterwards.
    """
    widest = max(matrix.units.shape[1], matrix.inputs.shape[1])
    blocks = spans(len(members), max(1, min(_PAIRED_IMAGES, _WORKING_VALUES // widest)))
    half = torch.zeros(classes, classes, dtype=torch.float64, device=members.device)
    for index, rows in enumerate(blocks):
        units, squares = matrix.units[rows].double(), matrix.inputs[rows].double().square()
        with_classes = half.new_zeros(classes, len(units))
        for others in blocks[: index + 1]:
            pairs = matrix.units[others].double() @ units.T
            pairs *= matrix.inputs[others].double().square() @ squares.T
            with_classes.index_add_(0, members[others], pairs, alpha=0.5 if others == rows else 1)
        half.index_add_(0, members[rows], with_classes.T)
    return half + half.T
