"""Bit vectors, packed eight to a byte."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from bitexp.borrow import as_array
from bitexp.errors import InputError
from bitexp.threads import parallel_map, spans


def row_bytes(size: int) -> int:
    return (size + 63) // 64 * 8


@dataclass(frozen=True, eq=False)
class Bits:
    """One vector of ``size`` bits for each image.

    Bit j is bit j % 8 of byte j // 8, and rows are padded with zeros to whole 64-bit words.
    A layer's bits count in (channel, row, column) order.
    """

    packed: np.ndarray
    size: int

    @classmethod
    def zeros(cls, rows: int, size: int) -> "Bits":
        return cls(np.zeros((rows, row_bytes(size)), np.uint8), size)

    @classmethod
    def from_array(cls, matrix: Any) -> "Bits":
        """From an ``[image, bit]`` matrix of booleans, or of zeros and ones."""
        array = as_array(matrix)
        if array.ndim != 2 or not array.shape[1]:
            raise InputError(f"expected an (images, bits) matrix, got shape {array.shape}")
        if array.dtype != bool and not ((array == 0) | (array == 1)).all():
            raise InputError("bits must be 0 or 1; for activations, pass `activations > 0`")
        bits = cls.zeros(*array.shape)
        packed = np.packbits(array.astype(bool, copy=False), axis=1, bitorder="little")
        bits.packed[:, : packed.shape[1]] = packed
        return bits

    @classmethod
    def from_activations(cls, activations: Tensor) -> "Bits":
        """``activations > 0`` for a batch of any shape and memory layout."""
        values = activations.detach()
        if values.is_cpu and values.ndim == 4 and values.dtype in _SIGNED_VIEWS:
            by_position = values.permute(0, 2, 3, 1)
            if by_position.is_contiguous():
                bits = cls.zeros(len(values), values[0].numel())
                signed = by_position.view(_SIGNED_VIEWS[values.dtype]).flatten(1, 2)
                _pack_channels_last(signed.numpy(), bits.packed)
                return bits
        return cls.from_array((values > 0).reshape(len(values), -1))

    @classmethod
    def concatenate(cls, parts: Sequence["Bits"]) -> "Bits":
        return cls(np.concatenate([part.packed for part in parts]), parts[0].size)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.size

    @property
    def words(self) -> np.ndarray:
        return np.ascontiguousarray(self.packed).view(np.uint64)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: Any) -> "Bits":
        """Some of the images. A tuple, as scikit-learn passes, gives the rows first."""
        rows = rows[0] if isinstance(rows, tuple) and rows[1:] == (Ellipsis,) else rows
        if isinstance(rows, tuple):
            raise InputError("Bits are indexed by image alone; use take(columns) for bits")
        return Bits(np.atleast_2d(self.packed[rows]), self.size)

    def __repr__(self) -> str:
        return f"Bits({len(self)} images x {self.size} bits)"

    def to_array(self) -> np.ndarray:
        return np.unpackbits(self.packed, axis=1, count=self.size, bitorder="little").view(bool)

    def take(self, columns: Any) -> "Bits":
        """The given bits of every image, in the given order."""
        wanted = as_array(columns)
        if wanted.ndim != 1 or wanted.dtype.kind not in "iu" or not len(wanted):
            raise InputError("columns must be a non-empty list of bit indices")
        if wanted.min() < 0 or wanted.max() >= self.size:
            raise InputError(f"bit indices must lie between 0 and {self.size - 1}")
        taken, wanted = Bits.zeros(len(self), len(wanted)), wanted.astype(np.int64)
        parallel_map(
            lambda s: _take(self.packed[s], wanted, taken.packed[s]), spans(len(self), 1024)
        )
        return taken


def as_bits(values: Any) -> Bits:
    return values if isinstance(values, Bits) else Bits.from_array(values)


# A float is positive exactly when its bits are, read as a signed integer; numba has no bfloat16.
_SIGNED_VIEWS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


@njit(nogil=True, cache=True)
def _pack_channels_last(values: np.ndarray, out: np.ndarray) -> None:
    """Packs ``[image, position, channel]`` by channel. Packing first leaves 1/32 to transpose."""
    images, positions, channels = values.shape
    runs = (positions + 31) // 32
    words = np.empty((runs, channels), np.uint32)
    spare = np.empty(out.shape[1] // 4 + 2, np.uint32)
    for image in range(images):
        words[:] = 0
        for position in range(positions):
            row, word = values[image, position], words[position // 32]
            bit = np.uint32(1 << position % 32)
            for channel in range(channels):
                word[channel] |= bit if row[channel] > 0 else np.uint32(0)
        spare[:] = 0
        for channel in range(channels):
            start, shift = divmod(channel * positions, 32)
            carry = np.uint64(spare[start])
            for run in range(runs):
                carry |= np.uint64(words[run, channel]) << np.uint64(shift)
                spare[start + run] = carry
                carry >>= np.uint64(32)
            spare[start + runs] = carry
        target = out[image].view(np.uint32)
        for i in range(len(target)):
            target[i] = spare[i]


@njit(nogil=True, cache=True)
def _take(packed: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(packed)):
        for j, column in enumerate(columns):
            out[row, j >> 3] |= ((packed[row, column >> 3] >> (column & 7)) & 1) << (j & 7)
