"""Finding a detector in MLflow, and logging one whose threshold has been set anew."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from bitexp.errors import InputError, one_line, redact
from bitexp.records import Record
from bitexp.store import digest_bytes, serialise
from bitexp.tracking.artifacts import read_record, write_record
from bitexp.tracking.location import Location
from bitexp.tracking.logged_records import find_run, read_run
from bitexp.tracking.tracker import Tracker


@contextmanager
def logged_detector(reference: str) -> Iterator[tuple[Record, Path | None]]:
    """The record of a run's detector or of a model URI's, and its model's folder if it has one.

    The record leads into that folder, which lasts as long as the context.
    """
    from bitexp.serving import MODEL_FOLDER, contents_of, read_contents

    with tempfile.TemporaryDirectory() as scratch:
        if ":/" in reference or Path(reference, "MLmodel").is_file():
            try:
                folder = Path(download_artifacts(reference, dst_path=scratch))
                record = read_contents(contents_of(folder))
            except (MlflowException, OSError) as error:
                reason = one_line(error)
                raise InputError(f"{redact(reference)} is no bitexp detector ({reason})") from None
            yield record, folder
            return
        client = Location.current().open()
        run_id = find_run(client, reference).data.tags.get("bitexp.best_trial", reference)
        if not client.list_artifacts(run_id, MODEL_FOLDER):
            yield read_run(client, run_id)[0], None
            return
        folder = Path(client.download_artifacts(run_id, MODEL_FOLDER, scratch))
        yield replace(read_contents(contents_of(folder)), run_id=run_id), folder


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
    experiment = tracker.experiment_id
    if original.run_id:
        experiment = find_run(tracker.client, original.run_id).info.experiment_id
        tags["bitexp.recalibrates"] = original.run_id
    return tracker.log_run(experiment, changed, tags, files)
