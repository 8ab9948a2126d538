"""Where results go: the MLflow store, and the folder for what bitexp keeps beside it."""

import atexit
import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import mlflow
import psutil
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from platformdirs import user_data_path

from bitexp.errors import InputError, SweepError, one_line, redact
from bitexp.store import digest
from bitexp.tracking.moves import ARTIFACTS, folder_name, follow_move

_LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs", "NTFS")
_RESERVE_BYTES = 2**19


@dataclass(frozen=True, repr=False)
class Location:
    """``database`` is the SQLite file, if the store is one. ``uri`` may hold a password."""

    uri: str
    database: Path | None

    @classmethod
    def current(cls) -> "Location":
        """Wherever MLflow would log now, with a SQLite path made absolute."""
        uri = mlflow.get_tracking_uri()
        if not uri.startswith("sqlite:///"):
            return cls(uri, None)
        path, mark, options = uri.removeprefix("sqlite:///").partition("?")
        database = Path(unquote(path)).absolute()
        return cls(f"{_uri_of(database)}{mark}{options}", database)

    @property
    def public_uri(self) -> str:
        """The address without any password."""
        return redact(self.uri).replace("***@", "")

    @property
    def server(self) -> str | None:
        """The address of the tracking server, if the store is one."""
        return self.public_uri.rstrip("/") if self.uri.startswith("http") else None

    @property
    def is_databricks(self) -> bool:
        """Whether the store is a workspace, which has a UI of its own and paths for names."""
        return self.uri.partition(":")[0] == "databricks"

    @property
    def is_read_only(self) -> bool:
        """Whether the store is a database that cannot be written."""
        places = (self.database, self.database.parent) if self.database else ()
        return any(place.exists() and not os.access(place, os.W_OK) for place in places)

    @property
    def state(self) -> Path:
        """Holds the Optuna journal and the locks. It is not the cache, which users may clear."""
        if self.database:
            return self.database.parent / ARTIFACTS / f"{self.database.name}.optuna"
        return user_data_path("bitexp") / digest(self.public_uri)[:12]

    def artifact_root(self, experiment: str) -> str | None:
        """Beside the database, whatever the current folder is. A server chooses its own."""
        if not self.database:
            return None
        return (self.database.parent / ARTIFACTS / folder_name(experiment)).as_uri()

    def open(self) -> MlflowClient:
        """A client of a store that must exist already. If it has moved, its paths follow it."""
        if self.database and not self.database.is_file():
            raise InputError(
                f"there is no MLflow store {self.database}; go to the folder that holds "
                "mlflow.db, or set MLFLOW_TRACKING_URI"
            )
        try:
            database = self.database
            if database and self.is_read_only:
                database = _working_copy(database)
            client = MlflowClient(self.uri if database == self.database else _uri_of(database))
            client.search_experiments(max_results=1)
            if database and self.database:
                follow_move(database, self.database.parent)
                # MLflow remembers a run's folder by its id, which a copy of the store shares.
                _artifact_repos_cache.clear()
        except Exception as error:
            raise InputError(
                f"cannot open the MLflow store {self.public_uri}: {one_line(error)}"
            ) from None
        return client

    def create(self) -> MlflowClient:
        """A client of the store, which is made if it is missing."""
        self.require_writable()
        self.state.mkdir(parents=True, exist_ok=True)
        with FileLock(self.state / "store.lock"):
            if self.database and not self.database.exists():
                _create_database(self.database, self.state / "database.partial")
            return self.open()

    def require_writable(self) -> None:
        """Refuses a store that nothing can be logged to."""
        if self.is_read_only:
            raise InputError(
                f"the MLflow store {self.database} is read-only; work in a copy of its folder, or "
                "draw a report with --output DIR"
            )

    @contextmanager
    def with_room_to_fail(self) -> Iterator[None]:
        """Holds a little of the disk and gives it up on the way out, so that runs can be closed."""
        if not self.database:
            yield
            return
        with tempfile.TemporaryFile(dir=self.state, buffering=0) as reserve:
            reserve.write(os.urandom(_RESERVE_BYTES))
            yield

    @contextmanager
    def explaining_a_full_disk(self) -> Iterator[None]:
        """Puts one line in the place of the database's own text."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SweepError) or not (self.database and _is_disk_full(error)):
                raise
            raise SweepError(
                f"the disk of the MLflow store {self.database} is full; make room, and the same "
                "command continues"
            ) from error

    def flush(self) -> None:
        """Moves the write-ahead log into the database, so that a copy of that one file is whole."""
        if self.database:
            with closing(sqlite3.connect(self.database)) as connection:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _uri_of(database: Any) -> str:
    return f"sqlite:///{database.as_posix().replace('%', '%25')}"


def _is_disk_full(error: BaseException) -> bool:
    """MLflow passes on SQLite's error as text, and shutil that of a copy."""
    texts = "database or disk is full", os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
    return any(text in str(error) for text in texts)


def _working_copy(database: Path) -> Path:
    """MLflow writes to a store as it opens it, so one that is read-only is read through a copy."""
    folder = tempfile.mkdtemp(prefix="bitexp-store-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{database}-wal", Path(folder, f"{database.name}-wal"))
    return shutil.copyfile(database, Path(folder, database.name))


def _create_database(path: Path, partial: Path) -> None:
    """MLflow builds its schema in many steps. Built aside, a kill cannot leave half of one."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    partial.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "mlflow.db"
        store = SqlAlchemyStore(
            f"sqlite:///{scratch.as_posix()}", (path.parent / ARTIFACTS).as_uri()
        )
        store.engine.dispose()
        with (
            closing(sqlite3.connect(scratch)) as source,
            closing(sqlite3.connect(partial)) as target,
        ):
            source.backup(target)
            # A write-ahead log halves the cost of a run, but is unsafe on network file systems.
            if _is_on_local_disk(path):
                target.execute("PRAGMA journal_mode=WAL")
    partial.replace(path)


def _is_on_local_disk(path: Path) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    return (
        bool(mounts)
        and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in _LOCAL_DISKS
    )
