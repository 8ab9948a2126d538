"""The cache of finished work: content key -> arrays and JSON. It alone decides what is done."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bitexp.errors import InputError
from bitexp.records import Record

FORMAT_VERSION = 1

# Raise a kind's version with any fix that changes its results. The kinds that are computed from
# it change with it.
METHOD_VERSIONS = {
    "image": 2,
    "attack": 2,
    "features": 2,
    "robustness": 1,
    "training": 2,
    "network": 3,
    "own_training": 1,
    "own_network": 1,
    "failure": 1,
    "replicates": 1,
    "fiedler": 2,
    "detect": 2,
    "adaptive": 1,
    "measure": 1,
    "similarity": 1,
    "compare": 1,
    "figures": 1,
}
_COMPUTED_FROM = {
    "attack": ("image",),
    "features": ("attack",),
    "robustness": ("attack",),
    "network": ("training", "robustness"),
    "own_network": ("measure",),
    "fiedler": ("features",),
    "detect": ("features",),
    "adaptive": ("detect",),
    "measure": ("fiedler", "detect", "robustness"),
    "similarity": ("features",),
    "compare": ("measure",),
}


def digest(*parts: Any) -> str:
    """A stable digest of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def digest_bytes(*buffers: Any) -> str:
    """A digest of raw bytes, such as a file's or an array's."""
    hasher = hashlib.sha256()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()[:32]


def _versions(kind: str) -> list:
    return [METHOD_VERSIONS[kind], *map(_versions, _COMPUTED_FROM.get(kind, ()))]


def make_key(kind: str, /, **parts: Any) -> str:
    """The key of a result of some kind. Everything that decides it is a named JSON value."""
    return f"{digest(_versions(kind), parts)}.{kind}"


def seed_from(*parts: Any) -> int:
    """A seed that depends on the parts and on nothing else."""
    return int(digest(*parts)[:15], 16)


def serialise(arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> bytes:
    """The arrays as the content of a safetensors file."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    return save({name: np.asarray(a, order="C") for name, a in arrays.items()}, metadata)


@dataclass(frozen=True)
class Store:
    """A folder of safetensors files, one for each key, which processes can share.

    Results with a row for each image lie beside them, in the files of ``columns.py``.
    """

    root: Path

    @classmethod
    def at(cls, folder: str | Path | None = None) -> "Store":
        """The store in a folder, else in ``BITEXP_CACHE``, else in the user's cache."""
        chosen = folder or os.environ.get("BITEXP_CACHE") or user_cache_path("bitexp")
        root = Path(chosen).expanduser().resolve()
        if root.is_file():
            raise InputError(f"the cache {root} is a file; give a folder")
        return cls(root)

    @property
    def entries(self) -> Path:
        """The folder of finished work."""
        return self.root / f"bitexp-entries-v{FORMAT_VERSION}"

    @property
    def downloads(self) -> Path:
        """The folder of data sets that were fetched by name."""
        return self.root / "bitexp-downloads"

    def path(self, key: str) -> str:
        """An entry's file."""
        return f"{self.entries}/{key[:2]}/{key}"

    def __contains__(self, key: str) -> bool:
        """Whether the entry is there and whole. A truncated one counts as not done."""
        try:
            with safe_open(self.path(key), "np"):
                return True
        except (FileNotFoundError, SafetensorError):
            return False

    def put(self, key: str, arrays: Mapping[str, np.ndarray], data: Any = None) -> None:
        """Writes an entry so that readers see all of it or none."""
        path = Path(self.path(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(serialise(arrays, {"json": json.dumps(data)}))
            partial.replace(path)
        except PermissionError:
            # Windows cannot replace a file that another process is reading. That process has
            # the same result, or a checkpoint that will do.
            if not (partial.exists() and key in self):
                raise
        finally:
            partial.unlink(missing_ok=True)

    def get(self, key: str) -> tuple[dict[str, np.ndarray], Any]:
        """An entry's arrays and its JSON data."""
        with safe_open(self.path(key), "np") as entry:
            names = entry.keys()
            arrays = {name: entry.get_tensor(name) for name in names}
            return arrays, json.loads(entry.metadata()["json"])

    def put_record(self, record: Record) -> None:
        """Writes a record under its own key, without its children."""
        self.put(record.key, record.arrays, record.plain())

    def get_record(self, key: str) -> Record:
        """The record that was written under a key."""
        arrays, plain = self.get(key)
        return Record(**plain, arrays=arrays)

    def require_space(self, size: int) -> None:
        """Refuses work whose entries would not fit on the disk."""
        self.entries.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.entries).free
        if size > free:
            raise InputError(
                f"this needs about {size / 1e6:,.0f} MB in the cache {self.root}, which has "
                f"{free / 1e6:,.0f} MB free; use --cache DIR, or run `bitexp cache --clear`"
            )

    def size(self) -> int:
        """The bytes that it takes on the disk, as ``du`` counts them."""
        folders = [folder for folder in (self.entries, self.downloads) if folder.exists()]
        facts = (path.lstat() for folder in folders for path in (folder, *folder.rglob("*")))
        # Windows does not count blocks.
        return sum(512 * each.st_blocks if os.name == "posix" else each.st_size for each in facts)

    def clear(self) -> None:
        """Deletes what bitexp wrote, and nothing else that the folder may hold."""
        if not self.root.exists():
            return
        with self._gate():
            for user in self._users.glob("*.user"):
                try:
                    with FileLock(user, blocking=False):
                        pass
                except Timeout:
                    raise InputError(
                        f"a sweep is using the cache {self.root}; clear it when that has ended"
                    ) from None
                user.unlink(missing_ok=True)
            for folder in (self.entries, self.downloads):
                if folder.exists():
                    shutil.rmtree(folder)
        # This fails, as it should, if a sweep has signed in since.
        with suppress(OSError):
            (self._users / "gate.lock").unlink(missing_ok=True)
            self._users.rmdir()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the cache from being cleared. The lock dies with its process."""
        user = self._users / f"{uuid.uuid4().hex}.user"
        with ExitStack() as held:
            held.callback(user.unlink, missing_ok=True)
            with self._gate():
                held.enter_context(FileLock(user))
            yield

    @property
    def _users(self) -> Path:
        return self.root / "bitexp-locks"

    def _gate(self) -> FileLock:
        """Held while a sweep signs in, and for the whole of a clearing."""
        self._users.mkdir(parents=True, exist_ok=True)
        return FileLock(self._users / "gate.lock")
