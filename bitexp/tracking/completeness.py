"""Whether a run still has all that was logged to it."""

from collections.abc import Mapping
from pathlib import Path

from mlflow.artifacts import list_artifacts
from mlflow.entities import Run

from bitexp.records import Record
from bitexp.store import digest

_FILES_TAG, _CHILDREN_TAG = "bitexp.files", "bitexp.children"


def contents_tags(record: Record, folder: Path) -> dict[str, str]:
    """What a run should hold, given the folder of its files."""
    files = sum(path.is_file() for path in folder.rglob("*"))
    return {_FILES_TAG: str(files)} | _children_tag(record)


def _children_tag(record: Record) -> dict[str, str]:
    run_ids = [child.run_id for child in record.children]
    return {_CHILDREN_TAG: digest(run_ids)} if run_ids else {}


def has_same_children(tags: Mapping[str, str], record: Record) -> bool:
    """Whether a run's files lead to the runs that the record's children have now."""
    return tags.get(_CHILDREN_TAG) == _children_tag(record).get(_CHILDREN_TAG)


def has_its_files(run: Run, tracking_uri: str) -> bool:
    """Whether none of the run's artifacts has been deleted."""

    def count(path: str) -> int:
        uri = f"{run.info.artifact_uri}/{path}".rstrip("/")
        entries = list_artifacts(uri, tracking_uri=tracking_uri)
        return sum(count(f"{path}{Path(e.path).name}/") if e.is_dir else 1 for e in entries)

    return _FILES_TAG in run.data.tags and count("") >= int(run.data.tags[_FILES_TAG])
