"""Following a results folder that was moved or copied. MLflow stores absolute paths."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path

ARTIFACTS = "mlruns"
_IN_ARTIFACTS = re.compile(rf"((?:file:|/|[A-Za-z]:).*)[/\\]{ARTIFACTS}[/\\]([^/\\]+)")
# Each table and column that holds a path under an experiment's own.
_PATHS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def folder_name(experiment: str) -> str:
    """The folder in ``mlruns`` that bitexp gives an experiment."""
    return re.sub(r"[^\w-]", "_", experiment)[:80]


def follow_move(database: Path, home: Path) -> None:
    """Points the store at the ``mlruns`` in ``home``, if that is where its artifacts now are.

    Artifacts that were put elsewhere on purpose stay where they are.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        elsewhere = list(_elsewhere(connection, home))
        moved_homes = {
            old_home
            for number, _, old_home, _, new in elsewhere
            if _holds_its_runs(connection, number, new)
        }
        for number, name, old_home, old, new in elsewhere:
            has_moved, is_ours = old_home in moved_homes, new.name == folder_name(name)
            # If only the database was copied, old runs are still read from their old place.
            if has_moved or (is_ours and not Path(local_file_uri_to_path(old)).exists()):
                for table, column in _PATHS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old) + 1) = :old || '/'",
                        {"old": old, "new": new.as_uri()},
                    )
            if has_moved or is_ours:
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    (new.as_uri(), number),
                )


def _elsewhere(
    connection: sqlite3.Connection, home: Path
) -> Iterator[tuple[int, str, str, str, Path]]:
    """Experiments in another ``mlruns``: id, name, that folder's home, their place, and ours."""
    rows = connection.execute("SELECT experiment_id, name, artifact_location FROM experiments")
    for number, name, location in rows.fetchall():
        if match := _IN_ARTIFACTS.fullmatch(location or ""):
            old = Path(local_file_uri_to_path(location))
            if (new := home / ARTIFACTS / old.name).resolve() != old.resolve():
                yield number, name, local_file_uri_to_path(match[1]), location, new


def _holds_its_runs(connection: sqlite3.Connection, experiment: int, folder: Path) -> bool:
    """Ids are unique, so a folder that is named by one cannot be another store's."""
    rows = connection.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", (experiment,))
    return any((folder / run_id).is_dir() for (run_id,) in rows.fetchall())


def moved_along(path: str, home: Path) -> str:
    """A file that is gone from where it was, at the same place under ``home`` if it is there."""
    file, mark, selector = path.partition("#")
    if not Path(file).is_absolute() or Path(path).exists() or Path(file).exists():
        return path
    parts = Path(file).parts
    candidates = (home.joinpath(*parts[start:]) for start in range(1, len(parts)))
    return next((f"{each}{mark}{selector}" for each in candidates if each.exists()), path)
