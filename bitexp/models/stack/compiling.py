"""How the training kernels are compiled, and the memory that they work in."""

import numpy as np
from numba import njit

from bitexp.models.stack.lanes import LANES

compiled = njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
inlined = njit(inline="always")
f32 = np.float32


@compiled
def padded(count: int, multiple: int) -> int:
    """The count, rounded up to a multiple."""
    return (count + multiple - 1) // multiple * multiple


@compiled
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(size + LANES, np.float32)
    skip = (64 - np.int64(spare.ctypes.data) % 64) % 64 // 4
    return spare[skip : skip + size]
