"""Finding a detector in MLflow, and logging one whose threshold has been set anew."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from bitexp.errors import InputError, one_line, redact
from bitexp.records import FINDING_TAG, Record
from bitexp.store import digest_bytes, serialise
from bitexp.tracking.artifacts import read_record, write_record
from bitexp.tracking.location import Location
from bitexp.tracking.logged_records import find_run, read_run
from bitexp.tracking.moves import moved_along
from bitexp.tracking.tracker import Tracker
from bitexp.tracking.views import run_link

_IN_THE_STORE = ("runs:", "models:")


@contextmanager
def logged_detector(reference: str) -> Iterator[tuple[Record, Path | None]]:
    """The record of a run's detector or of a model URI's, and its model's folder if it has one.

    The record leads into that folder, which lasts as long as the context.
    """
    from bitexp.serving import MODEL_FOLDER, contents_of, read_contents

    with tempfile.TemporaryDirectory() as scratch:
        location = Location.current()
        if ":/" in reference or Path(reference, "MLmodel").is_file():
            # Opening the store lets it follow a move.
            store = location.open().tracking_uri if reference.startswith(_IN_THE_STORE) else None
            try:
                folder = Path(download_artifacts(reference, dst_path=scratch, tracking_uri=store))
                record = read_contents(contents_of(folder))
            except (MlflowException, OSError) as error:
                reason = one_line(error)
                raise InputError(f"{redact(reference)} is no bitexp detector ({reason})") from None
            yield _with_moved_files(record, location), folder
            return
        client = location.open()
        run_id = find_run(client, reference).data.tags.get("bitexp.best_trial", reference)
        if not client.list_artifacts(run_id, MODEL_FOLDER):
            yield _with_moved_files(read_run(client, run_id)[0], location), None
            return
        folder = Path(client.download_artifacts(run_id, MODEL_FOLDER, scratch))
        record = replace(read_contents(contents_of(folder)), run_id=run_id)
        yield _with_moved_files(record, location), folder


def _with_moved_files(record: Record, location: Location) -> Record:
    """A model or weights in the results folder moved with it. Their digest is checked later."""
    row: Any
    for row in record.tables.get("detector", []):
        for name in ("model", "weights"):
            if row[name] and location.database:
                row[name] = moved_along(row[name], location.database.parent)
    return record


def log_recalibrated(original: Record, changed: Record, model_folder: Path | None) -> str:
    """Logs a run, in the original's experiment, whose model differs only in its threshold."""
    from bitexp.serving import MODEL_FOLDER, contents_of, write_model

    rate = changed.tables["detector"][0]["false_positive_rate"]
    if model_folder:
        # As it is stored, its paths are relative to the model's folder.
        changed.tables = read_record(contents_of(model_folder).joinpath)[0].tables
        changed.tables["detector"][0]["false_positive_rate"] = rate

    def files(folder: Path) -> None:
        if model_folder:
            write_record(changed, contents_of(shutil.copytree(model_folder, folder / MODEL_FOLDER)))
        else:
            write_model(changed, folder)

    changed.name, changed.params = f"{original.name} recalibrated", {"false_positive_rate": rate}
    changed.key = digest_bytes(serialise(changed.arrays))
    tracker, tags = Tracker("detect", "recalibration", None), {"bitexp.level": "trial"}
    changed.tags[FINDING_TAG] = (
        f"Its threshold is set to flag {100 * (rate or 0):g}% of clean images."
    )
    experiment, links = tracker.experiment_id, {}
    if original.run_id:
        experiment = find_run(tracker.client, original.run_id).info.experiment_id
        tags["bitexp.recalibrates"] = original.run_id
        links["Original detector"] = run_link(experiment, original.run_id)
    return tracker.log_run(experiment, changed, tags, links, files)
