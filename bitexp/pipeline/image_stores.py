"""Where the pipeline keeps what it finds for each image: in memory, or in the cache on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bitexp.columns import open_column
from bitexp.store import Store, digest, make_key

Arrays = Mapping[str, np.ndarray]


class Column(Protocol):
    """One kind of result. Each array has a row for each image, which a text names."""

    def __contains__(self, row: str) -> bool: ...

    def put(self, rows: Sequence[str], arrays: Arrays) -> None:
        """Keeps the arrays' rows."""

    def get(self, rows: Sequence[str]) -> dict[str, np.ndarray]:
        """The arrays of rows that were put, as copies."""


class ImageStore(Protocol):
    """The results of one model."""

    def column(self, kind: str, **parts: Any) -> Column:
        """The results of a kind that the parts decide, besides the model and the image."""


class GrowingRows:
    """An array that grows in place, so that it never needs twice its size."""

    def __init__(self) -> None:
        self._bytes, self._like = bytearray(), np.empty(0)

    def append(self, rows: np.ndarray) -> None:
        """Adds rows at the end."""
        self._like = np.empty((0, *rows.shape[1:]), rows.dtype)
        self._bytes += np.ascontiguousarray(rows).data.cast("B")

    def array(self) -> np.ndarray:
        """A view of the rows. It must be let go before more are added."""
        return np.frombuffer(self._bytes, self._like.dtype).reshape(-1, *self._like.shape[1:])


class _MemoryColumn:
    def __init__(self, *, keeps: bool) -> None:
        self._keeps, self._count = keeps, 0
        self._places: dict[str, int] = {}
        self._arrays: dict[str, GrowingRows] = {}

    def __contains__(self, row: str) -> bool:
        return row in self._places

    def put(self, rows: Sequence[str], arrays: Arrays) -> None:
        if self._keeps:
            for name, array in arrays.items():
                self._arrays.setdefault(name, GrowingRows()).append(array)
            self._places |= {row: place for place, row in enumerate(rows, self._count)}
            self._count += len(rows)

    def get(self, rows: Sequence[str]) -> dict[str, np.ndarray]:
        places = np.array([self._places[row] for row in rows])
        return {name: kept.array()[places] for name, kept in self._arrays.items()}


@dataclass(frozen=True)
class MemoryImageStore:
    """Lasts for one call. Attacked images are not kept, since nothing asks for them twice."""

    _columns: dict[str, _MemoryColumn] = field(default_factory=dict)

    def column(self, kind: str, **parts: Any) -> Column:
        """The results of a kind that the parts decide."""
        return self._columns.setdefault(digest(kind, parts), _MemoryColumn(keeps=kind != "attack"))


@dataclass(frozen=True)
class CachedImageStore:
    """Entries of the cache, which later sweeps and other processes share.

    ``model`` is a digest of the model and of how images are framed for it.
    """

    store: Store
    model: str

    def column(self, kind: str, **parts: Any) -> Column:
        """The results of a kind that the parts decide."""
        return open_column(self.store, make_key(kind, model=self.model, parts=parts))
