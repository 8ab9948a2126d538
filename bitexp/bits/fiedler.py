"""Spectral partition of images by the Laplacian of their similarities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.linalg import LinearOperator, eigsh

from bitexp.arrays import as_array
from bitexp.bits.clusters import clusters_by_k_means, clusters_by_qr
from bitexp.bits.packed import Bits, as_bits
from bitexp.bits.products import sum_over_bits, sum_over_images
from bitexp.bits.rdm import as_rdm, hamming_rdm
from bitexp.errors import InputError, unknown
from bitexp.threads import one_blas_thread

Laplacian = Literal["normalised", "unnormalised"]
LAPLACIANS: tuple[Laplacian, ...] = get_args(Laplacian)

_Product = Callable[[np.ndarray], np.ndarray]
_DENSE_UP_TO = 400
_NEGLIGIBLE = 1e-8


@dataclass(frozen=True)
class Partition:
    """Clusters of images, and the eigenvectors that they came from."""

    labels: np.ndarray
    """Each image's cluster. The clusters are numbered from zero in no particular order."""
    vectors: np.ndarray
    """``[image, groups - 1]`` eigenvectors of length one, without the constant one."""
    eigenvalues: np.ndarray
    """The eigenvalues of ``vectors``, rising."""
    gap: float
    """The distance from the last eigenvalue used to the next, as a share of the next."""
    laplacian: Laplacian = "unnormalised"
    """Which Laplacian the eigenvectors belong to."""

    @property
    def vector(self) -> np.ndarray:
        """The Fiedler vector, signed so that its largest entry is positive."""
        return self.vectors[:, 0]

    @property
    def degenerate(self) -> bool:
        """Whether the next eigenvector is as good as the last used, so the choice is arbitrary."""
        return self.gap < _NEGLIGIBLE

    @property
    def disconnected(self) -> bool:
        """Whether some of the images have no similarity to any of the rest."""
        return bool(self.eigenvalues[0] < _zero_below(self.laplacian, len(self.labels)))

    @property
    def sign_labels(self) -> np.ndarray:
        """The paper's clusters for 2^l groups: sign patterns of the first l eigenvectors."""
        count = self.vectors.shape[1].bit_length()
        return (self.vectors[:, :count] > 0) @ (1 << np.arange(count))


def fiedler_partition(
    bits: Any = None, groups: int = 2, laplacian: Laplacian = "normalised", *, rdm: Any = None
) -> Partition:
    """Splits images by the eigenvectors of a Laplacian of A, one minus their distances.

    Args:
        bits: ``Bits``, or an ``[image, bit]`` matrix of zeros and ones; distances are Hamming's.
            A square matrix that holds other values is taken as ``rdm``.
        groups: How many clusters to make. Two are the signs of the Fiedler vector.
        laplacian: With D the row sums of A, ``normalised`` solves (D - A) v = lambda D v (Shi and
            Malik 2000) and finds more than two clusters by k-means. ``unnormalised`` is the paper's
            D - A, with pivoted QR; beyond two groups it tends to split off single outliers.
        rdm: Ready distances, in place of ``bits``: a symmetric matrix with a zero diagonal. If the
            largest is above 1, all are divided by it.
    """
    if laplacian not in LAPLACIANS:
        raise unknown("Laplacian", laplacian, LAPLACIANS)
    images = _bits_or_rdm(bits, rdm)
    if not isinstance(groups, int | np.integer) or not 2 <= groups <= len(images):
        raise InputError(f"cannot split {len(images)} images into {groups!r} groups")
    solve = _dense if len(images) <= max(_DENSE_UP_TO, 4 * groups) else _iterative
    with one_blas_thread():
        # One more than the clusters need, for the gap.
        values, vectors = solve(images, groups, laplacian)
        vectors = vectors[:, :-1]
        vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(groups - 1)])
        if groups == 2:
            labels = (vectors[:, 0] > 0).astype(np.int64)
        elif laplacian == "normalised":
            labels = clusters_by_k_means(vectors)
        else:
            labels = clusters_by_qr(vectors)
    gap = (values[-1] - values[-2]) / max(values[-1], _zero_below(laplacian, len(images)))
    return Partition(labels, vectors, values[:-1], float(gap), laplacian)


def _bits_or_rdm(bits: Any, rdm: Any) -> Bits | np.ndarray:
    if (bits is None) == (rdm is None):
        raise InputError("give either bits or rdm, and not both")
    if isinstance(rdm, Bits):
        raise InputError("rdm takes a matrix of distances; pass Bits as the first argument")
    if rdm is not None:
        return as_rdm(rdm)
    if isinstance(bits, Bits):
        return bits
    matrix = as_array(bits)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    if not is_square or ((matrix == 0) | (matrix == 1)).all():
        return as_bits(matrix)
    try:
        return as_rdm(matrix)
    except InputError as error:
        raise InputError(
            f"this square matrix is neither bits, which must be 0 or 1, nor distances: {error}"
        ) from None


def _zero_below(laplacian: Laplacian, images: int) -> float:
    """Eigenvalues of D - A grow with the number of images. Normalised ones stay below 2."""
    return _NEGLIGIBLE * (images if laplacian == "unnormalised" else 1)


# Both solvers lift the trivial eigenvector above all the others, which stay as they are. Adding 2
# to every entry of D - A lifts it to 2n. The normalised problem is solved in its symmetric form
# I - D^-1/2 A D^-1/2, whose trivial eigenvector is the root of the degrees; that is lifted to 3.
def _dense(
    images: Bits | np.ndarray, count: int, laplacian: Laplacian
) -> tuple[np.ndarray, np.ndarray]:
    """The ``count`` lowest non-trivial eigenvalues and their vectors, from the whole matrix."""
    similarity = 1 - (hamming_rdm(images) if isinstance(images, Bits) else images)
    degrees = similarity.sum(axis=1)
    if laplacian == "unnormalised":
        values, vectors = eigh(np.diag(degrees) - similarity + 2, driver="evd")
        return values[:count], vectors[:, :count]
    root_products = np.sqrt(np.outer(degrees, degrees))
    lifted = np.eye(len(images)) - similarity / root_products + 3 * root_products / degrees.sum()
    values, vectors = eigh(lifted, driver="evd")
    return values[:count], _from_symmetric_form(vectors[:, :count], degrees)


def _iterative(
    images: Bits | np.ndarray, count: int, laplacian: Laplacian
) -> tuple[np.ndarray, np.ndarray]:
    """The same by Lanczos iteration, which needs only products with A."""
    similar = partial(_similarity_product, images)
    degrees = similar(np.ones(len(images)))
    start = np.random.default_rng(0).standard_normal(len(images))

    def lowest(product: _Product, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        operator = LinearOperator((len(images), len(images)), product, dtype=np.float64)
        return eigsh(operator, count, which="SA", v0=start, **options)

    if laplacian == "unnormalised":
        return lowest(lambda x: degrees * x - similar(x) + 2 * x.sum(), tol=1e-11)
    roots = np.sqrt(degrees)
    trivial = roots / np.linalg.norm(roots)
    # Most of the steps go to the eigenvalue for the gap, whose error falls as the square of tol.
    values, vectors = lowest(
        lambda x: x - similar(x / roots) / roots + 3 * (trivial @ x) * trivial, tol=1e-7
    )
    return values, _from_symmetric_form(vectors, degrees)


def _similarity_product(images: Bits | np.ndarray, x: np.ndarray) -> np.ndarray:
    """A x. With k bits as +-1 in S, A = (1 + S S' / k) / 2, so bits need no n x n matrix."""
    if isinstance(images, Bits):
        return (x.sum() + sum_over_bits(images, sum_over_images(images, x)) / images.size) / 2
    return x.sum() - images @ x


def _from_symmetric_form(vectors: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    scaled = vectors / np.sqrt(degrees)[:, None]
    return scaled / np.linalg.norm(scaled, axis=0)
