"""Results with a row for each image, kept in a few long files of the cache.

Each process appends to a file of its own, so none needs a lock, even on a network disk. A file is a
run of frames: two lengths, the rows' names as JSON, and their arrays as safetensors. A frame that
was cut short ends its file, and its rows count as not done.
"""

import json
import os
import struct
import sys
import threading
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load

from bitexp.store import Store, serialise

_LENGTHS = struct.Struct("<QQ")


class _Frame(NamedTuple):
    """Where a frame's arrays lie, and how many rows of the column come before it."""

    rows_before: int
    file: Path
    start: int
    size: int


class StoredColumn:
    """The rows under one key. It knows of other processes' rows as of its last ``refresh``."""

    def __init__(self, stem: Path) -> None:
        self._stem, self._lock = stem, threading.RLock()
        self._own: tuple[int, Path] | None = None
        self._forget()

    def _forget(self) -> None:
        self._places: dict[str, int] = {}
        self._frames: list[_Frame] = []
        self._ends: dict[Path, int] = {}
        self._count = 0

    def refresh(self) -> None:
        """Reads the names in any new frames, or in all if a file has gone or shrunk."""
        with self._lock:
            files = self._stem.parent.glob(f"{self._stem.stem}-*{self._stem.suffix}")
            sizes = {file: file.stat().st_size for file in sorted(files)}
            if any(sizes.get(file, 0) < end for file, end in self._ends.items()):
                self._forget()
            for file, size in sizes.items():
                if size > self._ends.get(file, 0):
                    self._scan(file, size)

    def _scan(self, file: Path, size: int) -> None:
        with file.open("rb") as content:
            while (at := self._ends.get(file, 0)) + _LENGTHS.size <= size:
                content.seek(at)
                names_size, arrays_size = _LENGTHS.unpack(content.read(_LENGTHS.size))
                start = at + _LENGTHS.size + names_size
                if not names_size or start + arrays_size > size:
                    return
                try:
                    rows = json.loads(content.read(names_size))
                except ValueError:
                    return
                self._note(rows, file, start, arrays_size)

    def _note(self, rows: Sequence[str], file: Path, start: int, size: int) -> None:
        self._frames.append(_Frame(self._count, file, start, size))
        # Every layer's column has the same names, which are then held once.
        self._places.update((sys.intern(row), at) for at, row in enumerate(rows, self._count))
        self._count, self._ends[file] = self._count + len(rows), start + size

    def __contains__(self, row: str) -> bool:
        return row in self._places

    def put(self, rows: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
        """Keeps the arrays' rows, so that readers see all of them or none."""
        names, values = json.dumps(list(rows)).encode(), serialise(arrays)
        head = _LENGTHS.pack(len(names), len(values)) + names
        with self._lock:
            file = self._own_file()
            with file.open("ab") as content:
                content.writelines([head, values])
            self._note(rows, file, self._ends.get(file, 0) + len(head), len(values))

    def _own_file(self) -> Path:
        """A new one after a fork, and after anything that left the old one without a clean end."""
        if self._own and self._own[0] == os.getpid():
            file = self._own[1]
            if file.exists() and file.stat().st_size == self._ends.get(file):
                return file
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        self._own = os.getpid(), self._stem.with_stem(f"{self._stem.stem}-{uuid.uuid4().hex}")
        return self._own[1]

    def get(self, rows: Sequence[str]) -> dict[str, np.ndarray]:
        """The arrays of rows that were put, as copies. Each frame is read once."""
        wanted: dict[_Frame, list[tuple[int, int]]] = defaultdict(list)
        with self._lock:
            for index, row in enumerate(rows):
                place = self._places[row]
                frame = self._frames[bisect_right(self._frames, place, key=_rows_before) - 1]
                wanted[frame].append((index, place - frame.rows_before))
        arrays: dict[str, np.ndarray] = {}
        for frame, moves in wanted.items():
            with frame.file.open("rb") as content:
                content.seek(frame.start)
                stored = load(content.read(frame.size))
            targets, sources = np.array(moves).T
            for name, values in stored.items():
                if name not in arrays:
                    arrays[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                arrays[name][targets] = values[sources]
        return arrays


def _rows_before(frame: _Frame) -> int:
    return frame.rows_before


@lru_cache(maxsize=4096)
def _column_at(stem: str) -> StoredColumn:
    return StoredColumn(Path(stem))


def open_column(store: Store, key: str) -> StoredColumn:
    """The column under a key, as it is now."""
    column = _column_at(store.path(key))
    column.refresh()
    return column
