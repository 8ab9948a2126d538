"""A user's function that bitexp keys by its code, and sends to workers."""

import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from bitexp.errors import InputError, one_line
from bitexp.settings.fingerprint import Fingerprint, fingerprint


def checked_fingerprint(value: Any, name: str) -> Fingerprint:
    """Refuses a value that holds something with no content to digest, such as an open file."""
    try:
        return fingerprint(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"{name} refers to a value that cannot enter a cache key: {one_line(error)}"
        ) from None


def pickled_with_code(value: Any, modules: Iterable[str]) -> bytes:
    """These modules' code travels by value, since a worker may lack them or hold older ones."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as undo:
        for name in (set(modules) & set(sys.modules)) - registered:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(value)


@dataclass(frozen=True)
class UserFunction:
    """``digest`` is taken once, so a function that keeps notes as it runs keeps its key.

    ``modules`` are the user's own that its code comes from.
    """

    name: str
    digest: str
    modules: tuple[str, ...]
    call: Callable[..., Any] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"call": pickled_with_code(self.call, self.modules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, call=pickle.loads(state["call"]))
