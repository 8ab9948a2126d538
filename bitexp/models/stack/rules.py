"""Arithmetic that both forms of training share. It runs on numba's values and on tensors."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

_BETA_1, _BETA_2 = np.float32(0.9), np.float32(0.999)
_REST_1, _REST_2 = np.float32(0.1), np.float32(0.001)
_EPSILON, _HALF, _NEGLIGIBLE = np.float32(1e-8), np.float32(0.5), np.float32(1e-30)
_WORD = 0xFFFFFFFF
FIRST_FACTOR, SECOND_FACTOR = 0x21F0AAAD, 0x735A2D97


@register_jitable
def mask_draw(unit: Any, key: Any) -> Any:
    """A uniform 32-bit draw for one unit of one image.

    A hash needs no state, so the sparse form can skip the zero pixels and still get the masks of
    the dense form, which ``masks.py`` makes by the same steps in place.
    """
    x = (unit + key) & _WORD
    x = ((x ^ (x >> 16)) * FIRST_FACTOR) & _WORD
    x = ((x ^ (x >> 15)) * SECOND_FACTOR) & _WORD
    return x ^ (x >> 15)


@register_jitable
def attacked_count(batch_size: int) -> int:
    """Adversarial training attacks the first half of a batch, whose order is random."""
    return (batch_size + 1) // 2


@register_jitable
def bias_corrections(step: Any) -> tuple[Any, Any]:
    """The factors that unbias Adam's first and second moment after this many steps."""
    return 1 / (1 - 0.9**step), 1 / (1 - 0.999**step)


@register_jitable(error_model="numpy", fastmath=True)
def adam(
    weight: Any, mean: Any, square: Any, gradient: Any, decay: Any, step_size: Any, unbias: Any
) -> tuple[Any, Any, Any]:
    """One update as ``torch.optim.Adam`` makes it: the new weight and its two moments."""
    gradient = gradient + weight * decay
    mean = mean * _BETA_1 + gradient * _REST_1
    square = square * _BETA_2 + gradient * gradient * _REST_2
    # The moments of rarely lit pixels would decay into denormals, which are slow.
    mean = mean * (abs(mean) > _NEGLIGIBLE)
    square = square * (square > _NEGLIGIBLE)
    return weight - mean * step_size / ((square * unbias) ** _HALF + _EPSILON), mean, square
