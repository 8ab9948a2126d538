"""Spectral partition of images by the Laplacian of their Hamming similarities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from scipy.linalg import eigh, qr, svd
from scipy.sparse.linalg import LinearOperator, eigsh

from bitexp.bits.packed import Bits, as_bits
from bitexp.bits.rdm import hamming_rdm
from bitexp.errors import InputError
from bitexp.threads import one_blas_thread

_DENSE_UP_TO = 400
_NEGLIGIBLE = 1e-8
_BYTE_SIGNS = 2.0 * ((np.arange(256)[:, None] >> np.arange(8)) & 1) - 1


@dataclass(frozen=True)
class Partition:
    """``labels`` numbers the clusters arbitrarily; ``vectors`` are the non-trivial eigenvectors.

    ``gap`` is the relative distance from the last eigenvalue used to the next. If it is
    ``degenerate``, or the graph is ``disconnected``, the eigenvectors are not unique.
    """

    labels: np.ndarray
    vectors: np.ndarray
    eigenvalues: np.ndarray
    gap: float

    @property
    def vector(self) -> np.ndarray:
        """The Fiedler vector, signed so that its largest entry is positive."""
        return self.vectors[:, 0]

    @property
    def degenerate(self) -> bool:
        return self.gap < _NEGLIGIBLE

    @property
    def disconnected(self) -> bool:
        return bool(self.eigenvalues[0] < _NEGLIGIBLE * len(self.labels))

    @property
    def sign_labels(self) -> np.ndarray:
        """The paper's clusters for 2^l groups: sign patterns of the first l eigenvectors."""
        count = self.vectors.shape[1].bit_length()
        return (self.vectors[:, :count] > 0) @ (1 << np.arange(count))


def fiedler_partition(bits: Any, groups: int = 2) -> Partition:
    """Splits images by the eigenvectors of L = D - A, where A is one minus the Hamming distance.

    Two groups are the signs of the Fiedler vector. More are assigned by pivoted QR, which unlike
    sign patterns does not depend on the basis when eigenvalues are close.
    """
    bits = as_bits(bits)
    if not 2 <= groups <= len(bits):
        raise InputError(f"cannot split {len(bits)} images into {groups} groups")
    solve = _dense if len(bits) <= max(_DENSE_UP_TO, 4 * groups) else _matrix_free
    with one_blas_thread():
        values, vectors = solve(bits, groups)
    vectors = vectors[:, :-1]
    vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(groups - 1)])
    labels = (vectors[:, 0] > 0).astype(np.int64) if groups == 2 else _assign_by_qr(vectors)
    gap = (values[-1] - values[-2]) / max(values[-1], _NEGLIGIBLE * len(bits))
    return Partition(labels, vectors, values[:-1], float(gap))


# Both solvers add 2 to every entry of L. That lifts the constant eigenvector to 2n, above all the
# others, which it leaves as they are.
def _dense(bits: Bits, count: int) -> tuple[np.ndarray, np.ndarray]:
    similarity = 1 - hamming_rdm(bits)
    values, vectors = eigh(np.diag(similarity.sum(axis=1)) - similarity + 2, driver="evd")
    return values[:count], vectors[:, :count]


def _matrix_free(bits: Bits, count: int) -> tuple[np.ndarray, np.ndarray]:
    """With bits as +-1 in S, A = (1 + S S' / k) / 2, so no n x n matrix is needed."""
    packed, images = np.ascontiguousarray(bits.packed), len(bits)

    def similar(x: np.ndarray) -> np.ndarray:
        by_bit = _sum_by_byte(packed, x) @ _BYTE_SIGNS
        by_bit.reshape(-1)[bits.size :] = 0
        return (x.sum() + _look_up(packed, by_bit @ _BYTE_SIGNS.T) / bits.size) / 2

    degrees = similar(np.ones(images))
    laplacian = LinearOperator(
        (images, images), lambda x: degrees * x - similar(x) + 2 * x.sum(), dtype=np.float64
    )
    start = np.random.default_rng(0).standard_normal(images)
    return eigsh(laplacian, count, which="SA", v0=start, tol=1e-11)


@njit(nogil=True, cache=True)
def _sum_by_byte(packed: np.ndarray, x: np.ndarray) -> np.ndarray:
    sums = np.zeros((packed.shape[1], 256))
    # Eight bytes at a time keep their tables in the L1 cache.
    for first in range(0, packed.shape[1], 8):
        tables = sums[first : first + 8]
        for row in range(len(packed)):
            weight = x[row]
            for byte in range(8):
                tables[byte, packed[row, np.uint64(first + byte)]] += weight
    return sums


@njit(nogil=True, cache=True)
def _look_up(packed: np.ndarray, tables: np.ndarray) -> np.ndarray:
    out = np.zeros(len(packed))
    for first in range(0, packed.shape[1], 8):
        some = tables[first : first + 8]
        for row in range(len(packed)):
            total = 0.0
            for byte in range(8):
                total += some[byte, packed[row, np.uint64(first + byte)]]
            out[row] += total
    return out


def _assign_by_qr(vectors: np.ndarray) -> np.ndarray:
    """Damle, Minden and Ying (2019): rotate so that the pivot images lie on the axes."""
    basis = np.column_stack([np.full(len(vectors), len(vectors) ** -0.5), vectors])
    pivots = qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]
    left, _, right = svd(basis[pivots].T)
    return np.abs(basis @ left @ right).argmax(axis=1)
