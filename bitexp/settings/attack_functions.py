"""A user's function among the attacks: its name, its signature and its identity."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from bitexp.settings.user_function import UserFunction, checked_fingerprint


@dataclass(frozen=True)
class AttackFunction(UserFunction):
    """With ``has_epsilon``, it takes a budget."""

    has_epsilon: bool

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
        return cls(name, *checked_fingerprint(function, name), function, bool(budget))
