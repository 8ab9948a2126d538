"""Ctrl-C and SIGTERM, which must stop a sweep wherever they find it."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_SECONDS = 0.02


class _Terminated(SystemExit):
    """SIGTERM as an exception, so that runs are closed on the way out."""


def terminate(number: int, _: Any) -> None:
    """The command's handler of SIGTERM."""
    # A second signal must not cut short the closing of the runs.
    signal.signal(number, signal.SIG_IGN)
    raise _Terminated(128 + number)


@contextmanager
def never_swallowed() -> Iterator[None]:
    """Python drops an exception that is raised in a finaliser. An interruption is sent again."""
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, _Terminated):
            number = signal.SIGTERM
            signal.signal(number, terminate)
        elif isinstance(unraisable.exc_value, KeyboardInterrupt):
            number = signal.SIGINT
        else:
            previous(unraisable)
            return
        # Sent from here, it would be raised in this hook and be dropped too.
        threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [number]).start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
