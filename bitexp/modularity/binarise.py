"""Two-means in one dimension, solved exactly."""

import numpy as np
from numba import njit


def two_means(activations: np.ndarray) -> np.ndarray:
    """Whether each of ``[image, node]`` values is in its node's upper cluster.

    The cut is the one with the least within-cluster variance. A constant node is all zeros.
    """
    ordered = np.array(activations.T, order="C")
    ordered.sort(axis=1)
    return activations > _lower_maxima(ordered)


@njit(nogil=True, cache=True, error_model="numpy")
def _lower_maxima(ordered: np.ndarray) -> np.ndarray:
    count = ordered.shape[1]
    cuts = ordered[:, -1].copy()
    for node, values in enumerate(ordered):
        mean, below, best = values.astype(np.float64).mean(), 0.0, -1.0
        for size in range(1, count):
            below += values[size - 1] - mean
            between = below * below / (size * (count - size))
            if between > best and values[size - 1] < values[size]:
                best, cuts[node] = between, values[size - 1]
    return cuts
