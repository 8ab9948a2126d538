"""A supervised linear probe: whether bits tell groups apart, when it is told the groups."""

import numpy as np
from scipy.linalg import solve

from bitexp.bits.packed import Bits
from bitexp.bits.products import sum_over_bits, sum_over_images
from bitexp.bits.rdm import double_centre, hamming_rdm
from bitexp.threads import one_blas_thread, spans

# A bit's largest variance. The penalty then keeps pace with the bits' total, whatever their number.
_PENALTY_A_BIT = 0.25
_IMAGES_AT_ONCE = 1024


def probe_predictions(train: Bits, groups: np.ndarray, test: Bits) -> np.ndarray:
    """The group of each test image, by ridge regression on the training images' groups.

    It equals scikit-learn's ``RidgeClassifier(alpha=train.size / 4)``. The system solved has a row
    for each training image or for each bit, whichever are fewer.
    """
    names, members = np.unique(groups, return_inverse=True)
    targets = (members == np.arange(len(names))[:, None]).astype(np.float64)
    shares = targets.mean(axis=1)
    targets -= shares[:, None]
    with one_blas_thread():
        mean_signs = sum_over_images(train, np.full(len(train), 1 / len(train)))
        if len(train) <= train.size:
            by_image = _ridge(_gram_of_images(train), targets, train.size)
            weights = np.stack([sum_over_images(train, row) for row in by_image])
        else:
            covariances = np.stack([sum_over_images(train, row) for row in targets])
            weights = _ridge(_gram_of_bits(train), covariances, train.size)
        scores = np.column_stack([sum_over_bits(test, row) for row in weights])
        # A sign moves twice as far as its bit, and signs entered both the weights and the scores.
        scores = (scores - weights @ mean_signs) / 4 + shares
    return names[scores.argmax(axis=1)]


def _ridge(gram: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Each of ``rows`` times the inverse of the penalised ``gram``, which is overwritten."""
    gram[np.diag_indices_from(gram)] += _PENALTY_A_BIT * size
    return np.ascontiguousarray(solve(gram.T, rows.T, assume_a="pos", overwrite_a=True).T)


def _gram_of_images(bits: Bits) -> np.ndarray:
    """X X', for X the bits less their means."""
    gram = double_centre(hamming_rdm(bits))
    gram *= -bits.size / 2
    return gram


def _gram_of_bits(bits: Bits) -> np.ndarray:
    """X' X. It follows from the distances between bits, taken as vectors over the images."""
    by_bit, ones = Bits.zeros(bits.size, len(bits)), np.zeros(bits.size)
    for rows in spans(len(bits), _IMAGES_AT_ONCE):
        unpacked = np.ascontiguousarray(bits[rows].to_array().T)
        packed, first = np.packbits(unpacked, axis=1, bitorder="little"), rows.start // 8
        by_bit.packed[:, first : first + packed.shape[1]] = packed
        ones += np.bitwise_count(packed).sum(axis=1)
    both_set = (ones + ones[:, None] - len(bits) * hamming_rdm(by_bit)) / 2
    return both_set - np.outer(ones, ones) / len(bits)
