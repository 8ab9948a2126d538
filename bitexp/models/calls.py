"""The one tap mechanism: watching a model's torch calls as they happen.

Module hooks miss functional and reused activations, and never fire in exported models. A torch
function mode sees them all. A call is addressed by its operation and by how many such came before.
"""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch.overrides import TorchFunctionMode

Address = tuple[str, int]


@lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    return name.partition(".")[0].strip("_")


def operation_of(function: Any, args: tuple, kwargs: Any) -> str:
    """A name that is the same for a function, its in-place form and its exported form."""
    name = _plain_name(getattr(function, "__name__", ""))
    if name == "hardtanh":
        lowest = args[1] if len(args) > 1 else kwargs.get("min_val")
        return "relu" if lowest == 0 else name
    return "relu" if name == "relu6" else name


class StopForward(BaseException):
    """Ends a forward pass that has shown all that is needed. A model's ``except`` lets it by."""


class Watch(TorchFunctionMode):
    """Hands every torch call to ``call``, with its address."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "input" in kwargs and not args:
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        name = operation_of(function, args, kwargs)
        self._counts[name] += 1
        return self.call((name, self._counts[name] - 1), function, args, kwargs)

    def call(self, address: Address, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Makes the call and returns its result. Subclasses look at either."""
        raise NotImplementedError
