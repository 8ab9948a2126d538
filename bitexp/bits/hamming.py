"""The kernel that counts the bits in which images differ, blocked like a matrix product."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# A tile of counts fills half of AVX-512's registers, and the panels fit in the L2 cache.
_TILE_ROWS, _TILE_COLUMNS, _WORDS_AT_ONCE = 4, 32, 512
COLUMNS_AT_ONCE = 2 * _TILE_COLUMNS


@njit(nogil=True, cache=True, error_model="numpy")
def fill_distances(words: np.ndarray, size: int, left: int, right: int, out: np.ndarray) -> None:
    """Writes the distances of images ``left:right`` to images ``:right``, and their mirror image.

    ``words`` is a C-ordered ``[image, word]`` array that holds ``size`` bits for each image.
    """
    panel_count = -((left - right) // _TILE_COLUMNS)
    panels = np.zeros((panel_count, min(words.shape[1], _WORDS_AT_ONCE), _TILE_COLUMNS), np.uint64)
    counts = np.zeros((panel_count, right + _TILE_ROWS, _TILE_COLUMNS), np.uint64)
    for first in range(0, words.shape[1], _WORDS_AT_ONCE):
        length = min(_WORDS_AT_ONCE, words.shape[1] - first)
        for image in range(left, right):
            panel, column = divmod(image - left, _TILE_COLUMNS)
            source = words[image, first:]
            for word in range(length):
                panels[panel, word, column] = source[word]
        for top in range(0, right, _TILE_ROWS):
            for panel in range(panel_count):
                _count_tile(words, top, first, length, panels[panel], counts[panel, top:])  # type: ignore[call-arg]
    for panel in range(panel_count):
        start = left + panel * _TILE_COLUMNS
        for row in range(right):
            source, target = counts[panel, row], out[row, start:right]
            for column in range(min(_TILE_COLUMNS, len(target))):
                target[column] = source[column] / size
    # Mirroring a square at a time keeps the strided reads in the cache.
    for top in range(0, left, COLUMNS_AT_ONCE):
        rows = slice(top, min(top + COLUMNS_AT_ONCE, left))
        for image in range(left, right):
            column_above, row_beside = out[rows, image], out[image, rows]
            for row in range(len(row_beside)):
                row_beside[row] = column_above[row]


@intrinsic
def _count_tile(
    _: Any, words: Any, top: Any, first: Any, length: Any, panel: Any, counts: Any
) -> Any:
    """``counts[i, j] += popcount(words[top + i, first + w] ^ panel[w, j])`` for ``w < length``.

    Written in LLVM's portable vectors, because numba's loops keep the counts in memory and not in
    registers. Rows past the last image repeat it.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        top, first, length = arguments[1:4]
        words, panel, counts = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 4, 5)
        )
        integer = ir.IntType(64)
        vector = ir.VectorType(integer, _TILE_COLUMNS)
        count_ones = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector]), f"llvm.ctpop.v{_TILE_COLUMNS}i64"
        )

        def row_address(array: Any, row: Any) -> Any:
            start = builder.gep(array.data, [builder.mul(row, integer(_TILE_COLUMNS))])
            return builder.bitcast(start, vector.as_pointer())

        def in_every_lane(value: Any) -> Any:
            in_first = builder.insert_element(vector(None), value, integer(0))
            lane_zero = ir.VectorType(ir.IntType(32), _TILE_COLUMNS)(None)
            return builder.shuffle_vector(in_first, in_first, lane_zero)

        images, width = cgutils.unpack_tuple(builder, words.shape)
        last, sources, totals = builder.sub(images, integer(1)), [], []
        for offset in range(_TILE_ROWS):
            image = builder.add(top, integer(offset))
            image = builder.select(builder.icmp_signed("<", image, last), image, last)
            sources.append(builder.gep(words.data, [builder.add(builder.mul(image, width), first)]))
            so_far = builder.load(row_address(counts, integer(offset)), align=8)
            totals.append(cgutils.alloca_once_value(builder, so_far))
        with cgutils.for_range(builder, length) as loop:
            columns = builder.load(row_address(panel, loop.index), align=8)
            for source, total in zip(sources, totals, strict=True):
                word = in_every_lane(builder.load(builder.gep(source, [loop.index])))
                differing = builder.call(count_ones, [builder.xor(word, columns)])
                builder.store(builder.add(builder.load(total), differing), total)
        for offset, total in enumerate(totals):
            builder.store(builder.load(total), row_address(counts, integer(offset)), align=8)

    return types.void(words, types.int64, types.int64, types.int64, panel, counts), generate
