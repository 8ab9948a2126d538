"""The dense form's dropout masks, made a tile at a time in 32-bit arithmetic."""

import torch
from torch import Tensor

from bitexp.models.stack.rules import FIRST_FACTOR, SECOND_FACTOR
from bitexp.threads import spans

# The two buffers of a tile stay in a GPU's cache.
_TILE_VALUES = 2**21
_SIGN_BIT = -(2**31)


def kept_units(keys: Tensor, thresholds: Tensor, units: int) -> Tensor:
    """``[network, image, unit]``: whether ``rules.mask_draw`` reaches the network's threshold.

    ``keys`` is ``[network, image]``, with the bits of unsigned keys as int32. torch has no unsigned
    shifts, and the 64-bit integers that stand in for them would be sixteen times the mask's size.
    """
    flat_keys, places = keys.reshape(-1, 1), torch.arange(units).to(keys)
    # With the sign bit flipped, signed numbers compare as unsigned ones do.
    least = (thresholds + _SIGN_BIT).to(keys).repeat_interleave(keys.shape[1])[:, None]
    kept = keys.new_empty(len(flat_keys), units, dtype=torch.bool)
    tile = min(len(flat_keys), max(1, _TILE_VALUES // units))
    buffers = keys.new_empty(2, tile, units)
    for rows in spans(len(flat_keys), tile):
        draws, spare = buffers[:, : rows.stop - rows.start]
        torch.add(flat_keys[rows], places, out=draws)
        _mix(draws, 16, spare).mul_(FIRST_FACTOR)
        _mix(draws, 15, spare).mul_(SECOND_FACTOR)
        torch.ge(_mix(draws, 15, spare).bitwise_xor_(_SIGN_BIT), least[rows], out=kept[rows])
    return kept.view(*keys.shape, units)


def _mix(draws: Tensor, shift: int, spare: Tensor) -> Tensor:
    """``draws ^= draws >> shift``, where the shift brings in zeros."""
    torch.bitwise_right_shift(draws, shift, out=spare)
    return draws.bitwise_xor_(spare.bitwise_and_(2 ** (32 - shift) - 1))
