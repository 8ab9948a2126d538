"""Linear CKA as it is usually computed, from float32 Gram matrices (Kornblith et al. 2019)."""

import numpy as np


def float_gram(values):
    """NumPy sees the transpose and calls BLAS's syrk, which computes half of the products."""
    return values @ values.T


def centred(gram, unbiased):
    """The centred matrix as a vector of length one."""
    gram, images = gram.astype(np.float64), len(gram)
    if unbiased:
        np.fill_diagonal(gram, 0)
        means = gram.sum(axis=0) / (images - 2)
        gram += means.sum() / (images - 1) - means - means[:, None]
        np.fill_diagonal(gram, 0)
    else:
        means = gram.mean(axis=0)
        gram += means.mean() - means - means[:, None]
    return gram.ravel() / np.linalg.norm(gram)


def alignments(grams_a, grams_b, *, unbiased=False):
    """``[a, b]`` CKA between two sequences of Gram matrices."""
    rows = np.stack([centred(gram, unbiased) for gram in grams_a])
    return np.column_stack([rows @ centred(gram, unbiased) for gram in grams_b])
