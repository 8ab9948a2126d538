"""Bit vectors, packed eight to a byte."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from bitexp.arrays import as_array
from bitexp.bits.layout import Layout
from bitexp.errors import InputError
from bitexp.threads import parallel_map, spans


def row_bytes(size: int) -> int:
    """The bytes that hold ``size`` bits in whole 64-bit words."""
    return (size + 63) // 64 * 8


@dataclass(frozen=True, eq=False)
class Bits:
    """One vector of ``size`` bits for each image.

    Bit j is bit j % 8 of byte j // 8, and rows are padded with zeros to whole 64-bit words.
    A layer's bits count as its tensor flattens, and its ``layout`` says where each one lies.
    ``np.asarray(bits)`` is the ``[image, bit]`` matrix of booleans.

    >>> bits = Bits.from_array([[1, 0, 1], [0, 0, 1]])
    >>> bits.shape, np.asarray(bits.take([2, 0])).tolist()
    ((2, 3), [[True, True], [True, False]])
    """

    packed: np.ndarray
    size: int
    layout: Layout | None = None

    @classmethod
    def zeros(cls, rows: int, size: int) -> "Bits":
        """Vectors in which no bit is set."""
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
        """The images of all the parts, in order."""
        return replace(parts[0], packed=np.concatenate([part.packed for part in parts]))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of images and of bits."""
        return len(self), self.size

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of one image's values in the layer, such as (channels, rows, columns)."""
        return self.layout.shape if self.layout else (self.size,)

    @property
    def words(self) -> np.ndarray:
        """The rows as 64-bit words."""
        return np.ascontiguousarray(self.packed).view(np.uint64)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: Any) -> "Bits":
        """Some of the images. A tuple, as scikit-learn passes, gives the rows first."""
        rows = rows[0] if isinstance(rows, tuple) and rows[1:] == (Ellipsis,) else rows
        if isinstance(rows, tuple):
            raise InputError("Bits are indexed by image alone; use take(columns) for bits")
        return replace(self, packed=np.atleast_2d(self.packed[rows]))

    def __repr__(self) -> str:
        return f"Bits({len(self)} images x {self.size} bits)"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("packed bits cannot be seen as an array without a copy")
        return self.to_array().astype(dtype or bool, copy=False)

    def to_array(self) -> np.ndarray:
        """The ``[image, bit]`` matrix of booleans, which takes eight times the memory."""
        return np.unpackbits(self.packed, axis=1, count=self.size, bitorder="little").view(bool)

    def locate(self, columns: Any) -> np.ndarray:
        """A row of (channel, row, column) for each bit index, such as ``select_bits`` gives.

        A token that has no place in the image, such as a class token, is at row and column -1.
        """
        if self.layout is None:
            raise InputError("only a whole layer's bits, as from extract_bits, know their places")
        return self.layout.locate(self._checked(columns))

    def _checked(self, columns: Any) -> np.ndarray:
        wanted = as_array(columns)
        if wanted.ndim != 1 or wanted.dtype.kind not in "iu" or not len(wanted):
            raise InputError("columns must be a non-empty list of bit indices")
        if wanted.min() < 0 or wanted.max() >= self.size:
            raise InputError(f"bit indices must lie between 0 and {self.size - 1}")
        return wanted.astype(np.int64)

    def take(self, columns: Any) -> "Bits":
        """The given bits of every image, in the given order."""
        wanted = self._checked(columns)
        taken = Bits.zeros(len(self), len(wanted))
        parallel_map(
            lambda s: _take(self.packed[s], wanted, taken.packed[s]), spans(len(self), 1024)
        )
        return taken


def as_bits(values: Any) -> Bits:
    """``Bits``, from those or from a matrix of zeros and ones."""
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
