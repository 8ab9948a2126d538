"""Naming a model's ReLU layers, and finding the ones that a user asks for."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bitexp.errors import InputError, NotApplicableError, listing
from bitexp.models.calls import Address, Call, Trace


@dataclass(frozen=True)
class Tap:
    """A ReLU call. Positions count the default taps from 1, and then the others."""

    position: int
    name: str
    address: Address
    shape: tuple[int, ...]
    default: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def find_taps(traced: Trace) -> list[Tap]:
    """By default, each ReLU module's last call and every functional call.

    A module's earlier calls are ``name:1``, ``name:2``; the functional calls in a module are
    ``name.relu#1``, ``name.relu#2``.
    """
    relus = [call for call in traced.calls if call.operation == "relu"]
    totals = Counter(call.module for call in relus)
    seen: Counter[str] = Counter()
    taps = []
    for call in relus:
        seen[call.module] += 1
        nth = seen[call.module]
        default = not call.in_relu_module or nth == totals[call.module]
        suffix = f".relu#{nth}" if not call.in_relu_module else "" if default else f":{nth}"
        taps.append(Tap(0, (call.module + suffix).strip("."), call.address, call.shape, default))
    taps.sort(key=lambda tap: not tap.default)
    return [replace(tap, position=position) for position, tap in enumerate(taps, 1)]


def choose_taps(taps: list[Tap], wanted: Iterable[object]) -> list[Tap]:
    """Taps by position, range (``1-17``), name, enclosing module, ``last`` or ``all``."""
    if not taps:
        raise NotApplicableError("the model calls no ReLU or ReLU6, so it has no bits")
    chosen = {tap for item in wanted for tap in _matching(taps, str(item).strip())}
    if not chosen:
        raise InputError("name at least one layer")
    return sorted(chosen, key=lambda tap: tap.position)


def _matching(taps: list[Tap], item: str) -> list[Tap]:
    defaults = [tap for tap in taps if tap.default]
    if item.lower() in ("all", "last"):
        return defaults if item.lower() == "all" else defaults[-1:]
    if match := re.fullmatch(r"(\d{1,9})(?: *(?:-|\.\.) *(\d{1,9}))?", item):
        first, last = int(match[1]), int(match[2] or match[1])
        found = taps[first - 1 : last] if 1 <= first <= last <= len(taps) else []
    else:
        # A name made of digits, as in a Sequential, is written with a leading dot.
        name = item.lstrip(".")
        inside = [tap for tap in defaults if tap.name.startswith(f"{name}.")]
        found = [tap for tap in taps if tap.name == name] or inside[-1:]
    if not found:
        raise InputError(
            f"no ReLU fires at layer {item!r}; choices: 1-{len(defaults)}, last, all, "
            f"{listing(tap.name for tap in defaults)}"
        )
    return found


def last_call_in(traced: Trace, module: str) -> Call | None:
    """The call that gives a module's output."""
    inside = [c for c in traced.calls if f"{c.module}.".startswith(f"{module}.") and c.shape]
    return inside[-1] if inside else None


@dataclass(frozen=True)
class Latent:
    """Where a model's embedding is read: the input or the output of a call."""

    name: str
    address: Address
    is_input: bool


def find_latent(traced: Trace) -> Latent | None:
    """The input of the last layer with weights on the way to the logits."""
    call = traced.output
    while call and call.operation not in ("linear", "conv1d", "conv2d", "matmul"):
        call = call.source
    if call:
        return Latent(f"the input of {call.module or call.operation}", call.address, is_input=True)
    relus = [tap for tap in find_taps(traced) if tap.default]
    return Latent(relus[-1].name, relus[-1].address, is_input=False) if relus else None
