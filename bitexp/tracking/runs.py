"""Writing to and searching MLflow runs, in as few requests as MLflow allows."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from bitexp.errors import printable, redact
from bitexp.records import Record
from bitexp.settings.values import show

Files = Callable[[Path], None]


def log_values(
    client: MlflowClient, run_id: str, record: Record, *, step: int = 0, known: Collection[str] = ()
) -> None:
    """One synchronous batch. ``known`` parameters are left alone: MLflow refuses to change any."""
    now = int(time.time() * 1000)
    metrics = [Metric(name, value, now, step) for name, value in record.metrics.items()]
    metrics += [
        Metric(name, v, now, s) for name, points in record.histories.items() for s, v in points
    ]
    params = [Param(k, redact(show(v))) for k, v in record.params.items() if k not in known]
    tags = record.tags | ({"bitexp.notes": " ".join(record.notes)[:5000]} if record.notes else {})
    run_tags = [RunTag(name, printable(redact(text))) for name, text in tags.items()]
    client.log_batch(run_id, metrics, params, run_tags, synchronous=True)


@contextmanager
def written(*writers: Files) -> Iterator[Path]:
    """A temporary folder that holds whatever the writers put in it."""
    with tempfile.TemporaryDirectory() as folder:
        for write in writers:
            write(Path(folder))
        yield Path(folder)


def log_files(client: MlflowClient, run_id: str, *writers: Files, under: str | None = None) -> None:
    """Logs the writers' files in one upload."""
    with written(*writers) as folder:
        client.log_artifacts(run_id, str(folder), under)


def search(
    client: MlflowClient, experiments: Sequence[str], query: str, view: int = ViewType.ACTIVE_ONLY
) -> Iterator[Run]:
    """Every match, over as many pages as it takes."""
    token = None
    while True:
        page = client.search_runs(list(experiments), query, view, page_token=token)
        yield from page
        if not (token := page.token):
            return
