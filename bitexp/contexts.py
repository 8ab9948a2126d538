"""Settings of the whole process that several jobs may need at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack


class Shared(ContextDecorator):
    """A context that overlapping jobs share: the first to come enters it, and the last leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager]) -> None:
        self._context, self._entered = context, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()
