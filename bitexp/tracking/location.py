"""Where results go: the MLflow store, and the folder for what bitexp keeps beside it."""

import re
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import mlflow
import psutil
from filelock import FileLock
from mlflow import MlflowClient
from platformdirs import user_data_path

from bitexp.errors import InputError, one_line, redact
from bitexp.store import digest

_LOCAL_DISKS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs", "NTFS")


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
        return cls(f"sqlite:///{database.as_posix().replace('%', '%25')}{mark}{options}", database)

    @property
    def public_uri(self) -> str:
        """The address without any password."""
        return redact(self.uri).replace("***@", "")

    @property
    def server(self) -> str | None:
        """The address of the tracking server, if the store is one."""
        return self.public_uri.rstrip("/") if self.uri.startswith("http") else None

    @property
    def state(self) -> Path:
        """Holds the Optuna journal and the locks. It is not the cache, which users may clear."""
        if self.database:
            return self.database.parent / "mlruns" / f"{self.database.name}.optuna"
        return user_data_path("bitexp") / digest(self.public_uri)[:12]

    def artifact_root(self, experiment: str) -> str | None:
        """Beside the database, whatever the current folder is. A server chooses its own."""
        if not self.database:
            return None
        return (self.database.parent / "mlruns" / re.sub(r"[^\w-]", "_", experiment)[:80]).as_uri()

    def open(self) -> MlflowClient:
        """A client of a store that must exist already."""
        if self.database and not self.database.is_file():
            raise InputError(
                f"there is no MLflow store {self.database}; go to the folder that holds "
                "mlflow.db, or set MLFLOW_TRACKING_URI"
            )
        try:
            client = MlflowClient(self.uri)
            client.search_experiments(max_results=1)
        except Exception as error:
            raise InputError(
                f"cannot open the MLflow store {self.public_uri}: {one_line(error)}"
            ) from None
        return client

    def create(self) -> MlflowClient:
        """A client of the store, which is made if it is missing."""
        self.state.mkdir(parents=True, exist_ok=True)
        with FileLock(self.state / "store.lock"):
            if self.database and not self.database.exists():
                _create_database(self.database, self.state / "database.partial")
            return self.open()

    def flush(self) -> None:
        """Moves the write-ahead log into the database, so that a copy of that one file is whole."""
        if self.database:
            with closing(sqlite3.connect(self.database)) as connection:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _create_database(path: Path, partial: Path) -> None:
    """MLflow builds its schema in many steps. Built aside, a kill cannot leave half of one."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    partial.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "mlflow.db"
        store = SqlAlchemyStore(
            f"sqlite:///{scratch.as_posix()}", (path.parent / "mlruns").as_uri()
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
