"""The Mahalanobis baseline."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from sklearn.covariance import ledoit_wolf
from sklearn.metrics.pairwise import pairwise_distances_argmin_min

_FEWEST_IMAGES = 3


class Mahalanobis:
    """Distance to the nearest class mean of clean embeddings (Lee et al. 2018).

    The classes share one covariance, shrunk by Ledoit-Wolf because images may be few. Classes
    with too few images for a mean of their own count as one.
    """

    def __init__(self, latent: np.ndarray, labels: np.ndarray) -> None:
        _, members, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        pooled = np.where(sizes[members] < _FEWEST_IMAGES, -1, members)
        classes, members = np.unique(pooled, return_inverse=True)
        means = np.stack(
            [latent[members == c].mean(axis=0, dtype=float) for c in range(len(classes))]
        )
        covariance, _ = ledoit_wolf(latent - means[members], assume_centered=True, block_size=4096)
        covariance[np.diag_indices_from(covariance)] += 1e-9 * (1 + covariance.diagonal().mean())
        self._root = cholesky(covariance, lower=True, overwrite_a=True)
        self._means = self._whitened(means)

    def _whitened(self, latent: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, latent.T.astype(float), lower=True).T

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        """The distance of each embedding."""
        return pairwise_distances_argmin_min(self._whitened(latent), self._means)[1]
