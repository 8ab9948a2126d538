"""A user's function among the attacks: its name, its signature and its identity."""

import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle

from bitexp.errors import one_line
from bitexp.settings.fingerprint import fingerprint


@dataclass(frozen=True)
class AttackFunction:
    """``digest`` is taken once, so a function that keeps notes as it runs keeps its key.

    ``modules`` are the user's own that its code comes from.
    """

    name: str
    has_epsilon: bool
    digest: str
    modules: tuple[str, ...]
    call: Callable[..., Any] = field(compare=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Refuses a function that cannot be named, called or keyed."""
        name = getattr(function, "__name__", "")
        if not name.isidentifier():
            raise ValueError("an attack is logged by its __name__; write a function with def")
        signature = inspect.signature(function)
        budget = {"epsilon": 0} if "epsilon" in signature.parameters else {}
        try:
            signature.bind("model", "images", "labels", **budget)
        except TypeError:
            raise ValueError(
                f"{name} must take (model, images, labels, epsilon), or the first three alone"
            ) from None
        try:
            digest, modules = fingerprint(function)
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"{name} refers to a value that cannot enter a cache key: {one_line(error)}"
            ) from None
        return cls(name, bool(budget), digest, modules, function)

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """The code travels by value, since a worker may lack its module or hold an older one."""
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as undo:
            for name in (set(self.modules) & set(sys.modules)) - registered:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return vars(self) | {"call": cloudpickle.dumps(self.call)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, call=pickle.loads(state["call"]))
