"""Chi-square selection of bits, equal to scikit-learn's ``SelectKBest(chi2)`` to the last tie."""

from typing import Any

import numpy as np
from numba import njit

from bitexp.arrays import as_array
from bitexp.bits.packed import as_bits
from bitexp.errors import InputError
from bitexp.threads import parallel_map, spans

_WORDS_AT_ONCE = 256
_LOW_BITS = np.uint64(0x0101010101010101)


def select_bits(bits: Any, labels: Any, k: int) -> np.ndarray:
    """The sorted indices of the k bits that depend most on the labels."""
    return top_columns(chi_square(bits, labels), k)


def top_columns(scores: np.ndarray, k: int) -> np.ndarray:
    """The sorted indices of the k highest scores. Of equal scores, the last ones win."""
    if not isinstance(k, int | np.integer) or not 1 <= k <= len(scores):
        raise InputError(f"k is {k}, but there are {len(scores)} bits; choose 1 to {len(scores)}")
    cut = np.partition(scores, -k)[-k]
    above, tied = np.flatnonzero(scores > cut), np.flatnonzero(scores == cut)
    return np.sort(np.concatenate([above, tied[len(above) - k :]]))


def chi_square(bits: Any, labels: Any) -> np.ndarray:
    """Each bit's score, which counts ones only. A bit that is never set scores minus infinity."""
    bits, labels = as_bits(bits), as_array(labels)
    if labels.shape != (len(bits),):
        raise InputError(f"expected one label for each of {len(bits)} images, got {labels.shape}")
    classes, members, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(classes) < 2:
        raise InputError("selecting bits needs more than 1 class")
    words, rows = bits.words, np.argsort(members, kind="stable")
    scores = np.empty(words.shape[1] * 64)
    parallel_map(
        lambda s: _score(words, s.start, rows, sizes, scores[s.start * 64 : s.stop * 64]),
        spans(words.shape[1], _WORDS_AT_ONCE),
    )
    return scores[: bits.size]


@njit(nogil=True, cache=True)
def _score(
    words: np.ndarray, start: int, rows: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> None:
    width = len(out) // 64
    counts = np.zeros((len(sizes), width * 8, 8), np.int32)
    # Each byte of plane b counts bit b of that byte, so one addition serves eight bits.
    planes = np.empty((8, width), np.uint64)
    tallies = planes.view(np.uint8)
    first = 0
    for group, size in enumerate(sizes):
        for run in range(first, first + size, 255):
            planes[:] = 0
            for row in rows[run : min(run + 255, first + size)]:
                source = words[row, start : start + width]
                for bit in range(8):
                    plane = planes[bit]
                    for w in range(width):
                        plane[w] += (source[w] >> np.uint64(bit)) & _LOW_BITS
            for byte in range(width * 8):
                for bit in range(8):
                    counts[group, byte, bit] += tallies[bit, byte]
        first += size
    observed = counts.reshape(len(sizes), -1)
    totals, shares = observed.sum(axis=0), sizes / len(rows)
    for column in range(len(out)):
        out[column] = 0.0 if totals[column] else -np.inf
        if totals[column]:
            for group in range(len(sizes)):
                expected = shares[group] * totals[column]
                out[column] += (observed[group, column] - expected) ** 2 / expected
