"""Products of a vector with packed bits read as a matrix S of -1 and +1, by tables of bytes."""

import numpy as np
from numba import njit

from bitexp.bits.packed import Bits
from bitexp.threads import parallel_map, spans

_BYTE_SIGNS = 2.0 * ((np.arange(256)[:, None] >> np.arange(8)) & 1) - 1
# The tables of one word fit in the L1 cache, and that many rows' cache lines in the L2.
_WORD_BYTES, _ROWS_AT_ONCE = 8, 2048
# Less than this takes no longer than handing it to another thread.
_BYTES_FOR_A_THREAD = 2**20


def sum_over_images(bits: Bits, weights: np.ndarray) -> np.ndarray:
    """``S' weights``: for each bit, the sum of its signs weighted by image."""
    packed, sums = bits.words.view(np.uint8), np.zeros((bits.packed.shape[1], 256))
    # Threads share out the columns, so that no sum depends on how many threads there are.
    width = max(64, _BYTES_FOR_A_THREAD // len(bits) // 64 * 64)
    parallel_map(
        lambda part: _sum_by_byte(packed, part.start, weights, sums[part]), spans(len(sums), width)
    )
    return (sums @ _BYTE_SIGNS).reshape(-1)[: bits.size]


def sum_over_bits(bits: Bits, weights: np.ndarray) -> np.ndarray:
    """``S weights``: for each image, the sum of its signs weighted by bit."""
    packed, sums = bits.words.view(np.uint8), np.zeros(len(bits))
    padded = np.zeros((packed.shape[1], 8))
    padded.reshape(-1)[: bits.size] = weights
    tables = padded @ _BYTE_SIGNS.T
    height = max(_ROWS_AT_ONCE // 8, _BYTES_FOR_A_THREAD // packed.shape[1])
    parallel_map(lambda part: _look_up(packed[part], tables, sums[part]), spans(len(bits), height))
    return sums


@njit(nogil=True, cache=True)
def _sum_by_byte(packed: np.ndarray, start: int, weights: np.ndarray, sums: np.ndarray) -> None:
    for top in range(0, len(packed), _ROWS_AT_ONCE):
        rows, row_weights = packed[top : top + _ROWS_AT_ONCE], weights[top:]
        for first in range(0, len(sums), _WORD_BYTES):
            tables = sums[first : first + _WORD_BYTES]
            for row in range(len(rows)):
                weight = row_weights[row]
                for byte in range(_WORD_BYTES):
                    tables[byte, rows[row, np.uint64(start + first + byte)]] += weight


@njit(nogil=True, cache=True)
def _look_up(packed: np.ndarray, tables: np.ndarray, sums: np.ndarray) -> None:
    for top in range(0, len(packed), _ROWS_AT_ONCE):
        rows, row_sums = packed[top : top + _ROWS_AT_ONCE], sums[top:]
        for first in range(0, packed.shape[1], _WORD_BYTES):
            some = tables[first : first + _WORD_BYTES]
            for row in range(len(rows)):
                total = 0.0
                for byte in range(_WORD_BYTES):
                    total += some[byte, rows[row, np.uint64(first + byte)]]
                row_sums[row] += total
