"""The settings of MLflow that bitexp works under, unless the user has chosen others."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from bitexp.contexts import Shared

_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own default waits four minutes for a server that is not there.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}


def _nothing(_: logging.LogRecord) -> bool:
    return False


@contextmanager
def _with_defaults() -> Iterator[None]:
    unset = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset)
    # This logger prints a traceback of each database error, which is then raised all the same.
    logger = logging.getLogger("mlflow.store.db.utils")
    logger.addFilter(_nothing)
    try:
        yield
    finally:
        logger.removeFilter(_nothing)
        for name in unset:
            os.environ.pop(name, None)


BRIEF_MLFLOW = Shared(_with_defaults)
