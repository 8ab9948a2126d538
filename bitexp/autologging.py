"""Keeping bitexp's own fits out of a user's ``mlflow.autolog()``."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bitexp.contexts import Shared


@contextmanager
def _disabled() -> Iterator[None]:
    # Autologging cannot be on unless MLflow is loaded, and importing it would take a second.
    utilities = sys.modules.get("mlflow.utils.autologging_utils")
    if utilities is None:
        yield
        return
    with utilities.disable_autologging():
        yield


# MLflow's own context cannot be nested.
NO_AUTOLOGGING = Shared(_disabled)
