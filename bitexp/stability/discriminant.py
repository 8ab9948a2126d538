"""Fisher's linear discriminants for rows that have thousands of columns.

Each attack's direction is ``(covariance + shrinkage I)^-1 (its mean - the benign mean)``, in units
of each column's spread. The means use every row. The covariance uses a sample of rows, and is
inverted through their Gram matrix (Woodbury's identity), so its cost does not grow with the data.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitexp.threads import spans

SHRINKAGE = 3.0
SAMPLE_ROWS = 2500
_CHUNK_ROWS = 256


def fit_discriminants(rows: np.ndarray, classes: Tensor, folds: Tensor) -> tuple[Tensor, ...]:
    """Directions ``[column, attack]``, their offsets, and each row's held-out projections.

    Class 0 is benign. A row's projections come from a fit that left out the row's fold. The model
    is the mean of those fits, so that new rows' projections are on the same scale.
    """
    sums, counts = _class_sums(rows, classes, folds)
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:SAMPLE_ROWS])
    sample = torch.from_numpy(rows[chosen]).float()
    spread = sample.std(dim=0)
    # A channel that hardly ever fires must not be magnified without limit.
    spread += 0.1 * spread.mean() + 1e-6
    class_means = sums.sum(dim=0) / counts.sum(dim=0)
    for span in spans(len(sample), _CHUNK_ROWS):
        sample[span] = (sample[span] - class_means[classes[chosen[span]]]) / spread
    gram = sample @ sample.T

    fits, offsets = [], []
    for fold in range(len(sums)):
        others = torch.arange(len(sums)) != fold
        seen = counts[others].sum(dim=0)
        means = sums[others].sum(dim=0) / seen.clamp(min=1)
        gaps = ((means[1:] - means[0]) * (seen[1:] > 0) / spread).T
        directions = _whitened(gaps, sample, gram, folds[chosen] != fold)
        directions = functional.normalize(directions, dim=0) / spread[:, None]
        fits.append(directions)
        offsets.append(means[0] @ directions)
    by_fold, offset_by_fold = torch.stack(fits, dim=1), torch.stack(offsets)
    projections = _project(rows, by_fold.flatten(1)).unflatten(1, offset_by_fold.shape)
    held_out = (projections - offset_by_fold)[torch.arange(len(rows)), folds]
    return by_fold.mean(dim=1), offset_by_fold.mean(dim=0), held_out


def _class_sums(rows: np.ndarray, classes: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """The sums ``[fold, class, column]`` and the counts ``[fold, class, 1]`` of the rows."""
    shape = int(folds.max()) + 1, int(classes.max()) + 1
    cells = folds * shape[1] + classes
    sums = torch.zeros(shape[0] * shape[1], rows.shape[1])
    for span in spans(len(rows), _CHUNK_ROWS):
        sums.index_add_(0, cells[span], torch.tensor(rows[span]).float())
    return sums.unflatten(0, shape), cells.bincount(minlength=len(sums)).view(*shape, 1)


def _whitened(gaps: Tensor, sample: Tensor, gram: Tensor, used: Tensor) -> Tensor:
    """A positive multiple of ``(covariance of the used rows + shrinkage I)^-1 gaps``."""
    system = gram[used][:, used]
    system.diagonal().add_(SHRINKAGE * len(system))
    mixture = torch.zeros(len(sample), gaps.shape[1])
    mixture[used] = torch.cholesky_solve((sample @ gaps)[used], torch.linalg.cholesky(system))
    return gaps - sample.T @ mixture


def _project(rows: np.ndarray, directions: Tensor) -> Tensor:
    """``rows @ directions``, without ever holding all the rows in single precision."""
    projections = torch.empty(len(rows), directions.shape[1])
    for span in spans(len(rows), _CHUNK_ROWS):
        projections[span] = torch.tensor(rows[span]).float() @ directions
    return projections
