"""Finding the layers that a user asks for by number or by name."""

import re
from collections.abc import Iterable

from bitexp.errors import InputError, NotApplicableError, listing, unknown
from bitexp.models.layers import Site, Tap, output_site
from bitexp.models.probing import Probe


def choose_taps(taps: list[Tap], wanted: Iterable[object]) -> list[Tap]:
    """Taps by position, range (``1-17``), name, enclosing module, ``last`` or ``all``."""
    if not any(tap.default for tap in taps):
        raise NotApplicableError(
            "the model has no hidden gate, such as a ReLU, GELU or tanh, so it has no bits"
        )
    chosen = {tap for item in wanted for tap in _matching(taps, str(item).strip())}
    if not chosen:
        raise InputError("name at least one layer")
    return sorted(chosen, key=lambda tap: tap.position)


def deepest(taps: list[Tap], probe: Probe) -> Tap:
    """The tap that the model reaches last. One on the main path goes before any that is not."""
    order = {call.address: index for index, call in enumerate(probe.calls)}
    return max(taps, key=lambda tap: (tap.on_main_path, order[tap.address]))


def _last_of(defaults: list[Tap]) -> list[Tap]:
    return ([tap for tap in defaults if tap.on_main_path] or defaults)[-1:]


def _matching(taps: list[Tap], item: str) -> list[Tap]:
    defaults = [tap for tap in taps if tap.default]
    if item.lower() in ("all", "last"):
        return defaults if item.lower() == "all" else _last_of(defaults)
    if match := re.fullmatch(r"(\d{1,9})(?: *(?:-|\.\.) *(\d{1,9}))?", item):
        first, last = int(match[1]), int(match[2] or match[1])
        found = taps[first - 1 : last] if 1 <= first <= last <= len(taps) else []
    else:
        # A name made of digits, as in a Sequential, is written with a leading dot.
        name = item.lstrip(".")
        inside = [tap for tap in taps if tap.name.startswith(f"{name}.")]
        found = [tap for tap in taps if tap.name == name]
        found = found or _last_of([tap for tap in inside if tap.default] or inside)
    if not found:
        raise InputError(
            f"no gate fires at layer {item!r}; choices: 1-{len(defaults)}, last, all, "
            f"{listing(tap.name for tap in defaults)}"
        )
    return found


def choose_site(name: str, taps: list[Tap], probe: Probe) -> Site:
    """The output of a module or of a gate. As for layers, a bare number is a position."""
    calls = [call for call in probe.calls if call.address in probe.batch_axes]
    inside = [call for call in calls if f"{call.module}.".startswith(f"{name.lstrip('.')}.")]
    if inside and not name.isdigit():
        return output_site(name, inside[-1], probe)
    if taps and (name.isdigit() or name in ["last", *(tap.name for tap in taps)]):
        (tap,) = choose_taps(taps, [name])
        return output_site(tap.name, next(c for c in calls if c.address == tap.address), probe)
    modules = dict.fromkeys(call.module for call in calls if call.module)
    raise unknown("relay_layer", name, [f".{m}" if m.isdigit() else m for m in modules])
