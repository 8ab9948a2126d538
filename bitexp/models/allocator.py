"""Keeping one batch's memory for the next, without changing the allocator's settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bitexp.contexts import Shared

# Just under the largest block that glibc will ever take from its heap.
_BLOCK_BYTES = 31 * 2**20
_BLOCKS = 16


@contextmanager
def _reserved() -> Iterator[None]:
    """glibc returns freed memory only from the top of its heap, so one block there keeps the rest.

    Otherwise every batch's feature maps are faulted in again, which costs up to a fifth of the
    time. The blocks are never written to, and so take no memory themselves.
    """
    # Once it has seen a block of some size freed, glibc takes such blocks from the heap.
    np.empty(_BLOCK_BYTES, np.uint8)
    top = max(
        [np.empty(_BLOCK_BYTES - 2**20, np.uint8) for _ in range(_BLOCKS)],
        key=lambda block: block.ctypes.data,
    )
    try:
        yield
    finally:
        del top


ROOM_FOR_FEATURE_MAPS = Shared(_reserved)
