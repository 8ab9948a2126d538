"""Representational dissimilarity matrices, and how alike two of them are."""

from typing import Any

import numpy as np

from bitexp.arrays import as_array
from bitexp.bits.hamming import COLUMNS_AT_ONCE, fill_distances
from bitexp.bits.packed import as_bits
from bitexp.errors import InputError
from bitexp.threads import parallel_map, spans

# As a share of the largest distance. Distances from float32 products are this far off at zero.
_ROUNDING = 2e-3


def hamming_rdm(bits: Any) -> np.ndarray:
    """The share of bits in which each pair of images differs, as a square matrix."""
    bits = as_bits(bits)
    words, rdm = bits.words, np.empty((len(bits), len(bits)))
    # The last columns have the most rows above them, so they go first to keep the threads even.
    parallel_map(
        lambda columns: fill_distances(words, bits.size, columns.start, columns.stop, rdm),
        reversed(spans(len(bits), COLUMNS_AT_ONCE)),
    )
    return rdm


def as_rdm(matrix: Any) -> np.ndarray:
    """A checked float64 copy of a user's distances, divided by the largest if that is above 1."""
    array = as_array(matrix)
    if array.ndim != 2 or array.shape[0] != array.shape[1] or not array.size:
        hint = "; expand condensed distances with SciPy's squareform" if array.ndim == 1 else ""
        raise InputError(f"an RDM must be a square matrix, not of shape {array.shape}{hint}")
    if array.dtype.kind not in "biuf":
        raise InputError(f"an RDM must hold real numbers, not {array.dtype}")
    rdm = array.astype(np.float64)
    if not np.isfinite(rdm).all():
        raise InputError("the RDM holds NaN or infinity")
    tolerance = _ROUNDING * np.abs(rdm).max()
    if np.abs(rdm - rdm.T).max() > tolerance:
        raise InputError("an RDM must be symmetric")
    if np.abs(rdm.diagonal()).max() > tolerance:
        raise InputError("an RDM must have a zero diagonal; for similarities, pass 1 - similarity")
    if rdm.min() < -tolerance:
        raise InputError(f"an RDM cannot hold negative distances, such as {rdm.min():.3g}")
    rdm = np.maximum(rdm + rdm.T, 0) / 2
    np.fill_diagonal(rdm, 0)
    return rdm / max(rdm.max(), 1)


def double_centre(rdm: np.ndarray, *, unbiased: bool = False) -> np.ndarray:
    """Makes every row and column of a symmetric matrix sum to zero, in place, and returns it.

    ``unbiased`` leaves the diagonal out, which must be zero: the U-centring of Szekely and Rizzo.
    """
    images, sums = len(rdm), rdm.sum(axis=1)
    if unbiased:
        offsets = (sums - sums.sum() / (2 * (images - 1))) / (images - 2)
    else:
        offsets = (sums - sums.mean() / 2) / images
    rdm -= offsets
    rdm -= offsets[:, None]
    if unbiased:
        np.fill_diagonal(rdm, 0)
    return rdm


def cosine_rdm(embeddings: np.ndarray) -> np.ndarray:
    """One minus the cosine between each pair of rows, as a square matrix."""
    from sklearn.metrics.pairwise import cosine_distances

    return cosine_distances(embeddings.astype(np.float64))


def compare_rdms(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Pearson and Spearman on the upper triangles, and linear CKA on the double-centred whole."""
    from scipy.stats import rankdata

    upper = np.triu_indices(len(first), 1)
    pairs = np.stack([first[upper], second[upper]])
    a, b = (double_centre(rdm.astype(np.float64)) for rdm in (first, second))
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "pearson": np.corrcoef(pairs)[0, 1],
            "spearman": np.corrcoef(rankdata(pairs, axis=1))[0, 1],
            "cka": np.vdot(a, b) / np.sqrt(np.vdot(a, a) * np.vdot(b, b)),
        }
