"""Where each of a layer's bits lies: its channel, row and column."""

import math
from dataclasses import dataclass

import numpy as np

from bitexp.records import BitRow


@dataclass(frozen=True)
class Layout:
    """One image's values in a layer, in the order in which its bits count.

    The channels are the first or the last axis of ``shape``. The other axes hold a ``grid`` of rows
    and columns, after any tokens that have no place in the image, such as a ViT's class token.
    """

    shape: tuple[int, ...]
    channels_last: bool
    grid: tuple[int, int]

    @classmethod
    def of(cls, shape: tuple[int, ...], *, channels_last: bool, aspect: float = 1.0) -> "Layout":
        """``aspect`` is the image's width over its height, which says how tokens are arranged."""
        shape = shape or (1,)
        places = shape[:-1] if channels_last else shape[1:]
        if len(places) == 1:
            rows = max(1, int(math.sqrt(places[0] / aspect) + 1e-6))
            grid = rows, min(round(rows * aspect) or 1, places[0] // rows)
        else:
            grid = math.prod(places[:-1]), math.prod(places[-1:])
        return cls(shape, channels_last, grid)

    @property
    def size(self) -> int:
        """The number of values, and so of bits."""
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        """The number of channels: a convolution's filters, or a linear layer's units."""
        return self.shape[-1 if self.channels_last else 0]

    def locate(self, columns: np.ndarray) -> np.ndarray:
        """The channel, row and column of each bit. A token with no place is at -1, -1."""
        places = self.size // self.channels
        if self.channels_last:
            place, channel = np.divmod(columns, self.channels)
        else:
            channel, place = np.divmod(columns, places)
        place = place - (places - math.prod(self.grid))
        row, column = np.where(place < 0, -1, np.divmod(place, self.grid[1]))
        return np.stack([channel, row, column], axis=-1)

    def rows(self, columns: np.ndarray) -> list[BitRow]:
        """``locate`` as the rows of a table."""
        places = zip(columns.tolist(), self.locate(columns).tolist(), strict=True)
        return [BitRow(bit=bit, channel=at[0], row=at[1], column=at[2]) for bit, at in places]
