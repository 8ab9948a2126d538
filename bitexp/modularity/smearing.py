"""How far a functional association matrix is from one class a node."""

from typing import Any

import numpy as np

from bitexp.arrays import as_array
from bitexp.errors import InputError, NotApplicableError, unknown


def smearing(matrix: Any, *, form: str = "column") -> float:
    """Smearing of a ``[class, node]`` relay matrix.

    ``column`` is the mean over nodes of the column's sum minus its maximum. ``pairwise`` (Hintze,
    Kirkpatrick and Adami 2018) is the sum over nodes and class pairs of the smaller entry.
    Values compare only at equal image, class and node counts.
    """
    entries = as_array(matrix)
    if entries.ndim != 2:
        raise InputError(f"expected a (classes, nodes) matrix, got shape {entries.shape}")
    if len(entries) < 3:
        raise NotApplicableError("smearing needs three classes: with two, both rows of M are equal")
    if form == "column":
        return float(np.mean(entries.sum(axis=0) - entries.max(axis=0)))
    if form == "pairwise":
        # The i-th largest entry of a column is the minimum of i pairs.
        return float(np.arange(len(entries))[::-1] @ np.sort(entries, axis=0).sum(axis=1))
    raise unknown("smearing form", form, ("column", "pairwise"))
