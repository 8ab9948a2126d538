"""Representational dissimilarity matrices, and how alike two of them are."""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import intrinsic

from bitexp.bits.packed import as_bits
from bitexp.threads import parallel_map, spans

_ROWS_AT_ONCE, _COLUMNS_AT_ONCE, _WORDS_AT_ONCE = 32, 256, 16


def hamming_rdm(bits: Any) -> np.ndarray:
    """The share of bits in which each pair of images differs, as a square matrix."""
    bits = as_bits(bits)
    words, rdm = bits.words, np.empty((len(bits), len(bits)))
    by_word = np.ascontiguousarray(words.T)
    parallel_map(
        lambda s: _distances(words[s], by_word, bits.size, rdm[s]), spans(len(bits), _ROWS_AT_ONCE)
    )
    return rdm


@intrinsic
def _ones(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])


@njit(nogil=True, cache=True, error_model="numpy")
def _distances(rows: np.ndarray, by_word: np.ndarray, size: int, out: np.ndarray) -> None:
    words, images = by_word.shape
    counts = np.empty((len(rows), _COLUMNS_AT_ONCE), np.uint64)
    for left in range(0, images, _COLUMNS_AT_ONCE):
        right = min(left + _COLUMNS_AT_ONCE, images)
        counts[:] = 0
        for first in range(0, words, _WORDS_AT_ONCE):
            for i in range(len(rows)):
                count = counts[i]
                for w in range(first, min(first + _WORDS_AT_ONCE, words)):
                    word, others = rows[i, w], by_word[w, left:right]
                    for j in range(right - left):
                        count[j] += _ones(word ^ others[j])  # type: ignore[call-arg]
        for i in range(len(rows)):
            count, target = counts[i], out[i, left:right]
            for j in range(right - left):
                target[j] = count[j] / size


def cosine_rdm(embeddings: np.ndarray) -> np.ndarray:
    from sklearn.metrics.pairwise import cosine_distances

    return cosine_distances(embeddings.astype(np.float64))


def compare_rdms(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Pearson and Spearman on the upper triangles, and linear CKA on the double-centred whole."""
    from scipy.stats import rankdata

    upper = np.triu_indices(len(first), 1)
    pairs = np.stack([first[upper], second[upper]])
    a, b = (m - m.mean(axis=0) - m.mean(axis=1, keepdims=True) + m.mean() for m in (first, second))
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "pearson": np.corrcoef(pairs)[0, 1],
            "spearman": np.corrcoef(rankdata(pairs, axis=1))[0, 1],
            "cka": np.vdot(a, b) / np.sqrt(np.vdot(a, a) * np.vdot(b, b)),
        }
