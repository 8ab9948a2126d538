"""From the eigenvectors of a Laplacian to a cluster for each image, the same on every call."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from scipy.linalg import qr, svd
from scipy.sparse import csc_array

# Ward's method takes quadratic time and memory, so it sees a sample of a large set.
_WARD_IMAGES, _WARD_IMAGES_A_CLUSTER = 800, 4
_MOST_STEPS, _SETTLED = 100, 1e-5


def clusters_by_qr(vectors: np.ndarray) -> np.ndarray:
    """Damle, Minden and Ying (2019): rotate so that the pivot images lie on the axes.

    ``vectors`` is ``[image, eigenvector]`` without the constant one, so there is one cluster more.
    """
    basis = np.column_stack([np.full(len(vectors), len(vectors) ** -0.5), vectors])
    pivots = qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]
    left, _, right = svd(basis[pivots].T)
    return np.abs(basis @ left @ right).argmax(axis=1)


def clusters_by_k_means(vectors: np.ndarray) -> np.ndarray:
    """The tighter of two runs of k-means, started from pivoted QR and from Ward's clusters.

    QR finds small groups that a sample would miss. Among many groups its pivots are outliers, and
    Ward's start does better.
    """
    images, count = len(vectors), vectors.shape[1] + 1
    sample_size = max(_WARD_IMAGES, _WARD_IMAGES_A_CLUSTER * count)
    sample = vectors[np.random.default_rng(0).permutation(images)[:sample_size]]
    starts = [
        _centres(vectors, clusters_by_qr(vectors), count),
        _centres(sample, fcluster(ward(sample), count, "maxclust") - 1, count),
    ]
    runs = [_k_means(vectors, centres) for centres in starts]
    return min(runs, key=lambda run: run[1])[0]


def _centres(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Each cluster's mean. An empty cluster starts again from the origin."""
    membership = csc_array(
        (np.ones(len(points)), labels, np.arange(len(points) + 1)), (count, len(points))
    )
    return membership @ points / np.maximum(np.bincount(labels, minlength=count), 1)[:, None]


def _k_means(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, float]:
    """Lloyd's iteration: the labels, and their sum of squared distances from the centres."""
    points, spread = np.ascontiguousarray(points), np.inf
    total = np.square(points).sum()
    for _ in range(_MOST_STEPS):
        closeness = points @ centres.T
        closeness -= np.square(centres).sum(axis=1) / 2
        labels = closeness.argmax(axis=1)
        centres = _centres(points, labels, len(centres))
        sizes = np.bincount(labels, minlength=len(centres))
        before, spread = spread, total - sizes @ np.square(centres).sum(axis=1)
        if before - spread <= _SETTLED * abs(spread):
            break
    return labels, spread
