"""The places where a model can be read: its gates, for bits, and any other value, for units."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from bitexp.bits.layout import Layout
from bitexp.models.calls import Address
from bitexp.models.main_path import main_path
from bitexp.models.probing import BatchAxis, Probe
from bitexp.models.tracing import WEIGHTED_OPERATIONS, Call

# erf and tanh are also how GELU is written by hand, and softplus how Mish is.
GATES = (
    *("relu", "gelu", "silu", "mish", "hardswish", "leaky_relu", "prelu", "rrelu"),
    *("elu", "selu", "celu", "tanh", "glu", "softplus", "erf", "sigmoid"),
)
_RELU_MODULES = ("ReLU", "ReLU6", "Hardtanh")
_CHANNELS_FIRST = ("conv1d", "conv2d", "conv3d", "batch_norm", "group_norm")
_CHANNELS_LAST = ("linear", "matmul", "layer_norm", "multi_head_attention_forward")


@dataclass(frozen=True)
class Tap:
    """A gate. Its bits say whether its input is above zero.

    Positions count the ``default`` taps from 1, and then the others.
    """

    position: int
    name: str
    address: Address
    batch_axis: BatchAxis
    layout: Layout
    default: bool
    on_main_path: bool

    @property
    def size(self) -> int:
        """Bits an image."""
        return self.layout.size

    def parts(self) -> dict[str, Any]:
        """What decides its bits, for a key."""
        return {"gate": self.address}


@dataclass(frozen=True)
class Site:
    """The input or the output of a call, read as units. A map's units are its channels' means."""

    name: str
    address: Address
    is_input: bool
    batch_axis: BatchAxis
    channels_last: bool

    def parts(self) -> dict[str, Any]:
        """What decides its units, for a key."""
        return {"call": self.address, "is_input": self.is_input}


def find_taps(probe: Probe) -> list[Tap]:
    """Every gate that has values for each image.

    A ReLU network's default taps are its ReLUs. Any other's are the hidden gates on its main path.
    Of an activation module's calls only the last is a default; the earlier ones are ``name:1``,
    ``name:2``. The functional calls in a module are ``name.relu#1``, ``name.gelu#1`` and so on.
    """
    main = main_path(probe.calls, probe.output)
    gates = _gates(probe, main)
    hidden = {call for call in gates if call in main and not _squashes_the_logits(call, probe)}
    is_relu_network = {call.operation for call in hidden} <= {"relu"}
    blocks = _blocks(probe.calls)
    totals = Counter((call.module, call.operation) for call in gates)
    seen: Counter[tuple[str, str]] = Counter()
    taps = []
    for call in gates:
        kind = call.module, call.operation
        seen[kind] += 1
        is_relu, is_last = call.operation == "relu", seen[kind] == totals[kind]
        is_module = call.place.kind in _RELU_MODULES if is_relu else call.module not in blocks
        if is_module:
            name = call.module if is_last else f"{call.module}:{seen[kind]}"
        else:
            name = f"{call.module}.{call.operation}#{seen[kind]}".lstrip(".")
        eligible = is_relu if is_relu_network else call in hidden
        default = eligible and (is_last or not is_module)
        axis = probe.batch_axes[call.address]
        taps.append(Tap(0, name, call.address, axis, _layout(call, probe), default, call in main))
    taps.sort(key=lambda tap: (not tap.default, not tap.default and tap.address[0] != "relu"))
    return [replace(tap, position=position) for position, tap in enumerate(taps, 1)]


def _gates(probe: Probe, main: set[Call]) -> list[Call]:
    calls = [c for c in probe.calls if c.operation in GATES and c.address in probe.batch_axes]
    has_relus = any(call.operation == "relu" and call in main for call in calls)

    def is_gate(call: Call) -> bool:
        if call.operation == "sigmoid":
            # Beside ReLUs, or off the main path, it weighs values rather than gating its own.
            return call in main and not has_relus
        # In Mish, the input of tanh is always positive.
        return not (
            call.operation == "tanh" and call.source and call.source.operation == "softplus"
        )

    return list(filter(is_gate, calls))


def _squashes_the_logits(call: Call, probe: Probe) -> bool:
    return call is probe.output and call.operation in ("tanh", "sigmoid") and len(call.shape) <= 2


def _blocks(calls: list[Call]) -> set[str]:
    """The modules that are more than one activation: they have weights, children or two gates."""
    blocks = {"", *(call.module for call in calls if call.operation in WEIGHTED_OPERATIONS)}
    gates = {(c.module, c.operation) for c in calls if c.operation in set(GATES) - {"softplus"}}
    blocks.update(module for module, kinds in Counter(m for m, _ in gates).items() if kinds > 1)
    for module in {call.module for call in calls}:
        parts = module.split(".")
        blocks.update(".".join(parts[:length]) for length in range(1, len(parts)))
    return blocks


def _layout(call: Call, probe: Probe) -> Layout:
    shape = probe.batch_axes[call.address].shape_of_one(call.shape, len(probe.inputs))
    aspect = probe.inputs.shape[3] / probe.inputs.shape[2] if probe.inputs.ndim == 4 else 1.0
    return Layout.of(shape, channels_last=_has_channels_last(call), aspect=aspect)


def _has_channels_last(call: Call) -> bool:
    """Follows the value back to a layer that fixes its channel axis."""
    turned = False
    for each in call.ancestry():
        if each.operation in (*_CHANNELS_FIRST, *_CHANNELS_LAST):
            return (each.operation in _CHANNELS_LAST) != turned
        # Swapping the batch axis with another leaves the last axis where it is.
        moves_last_axis = bool(each.source and each.source.shape[-1:] != each.shape[-1:])
        turned ^= each.operation in ("permute", "transpose") and moves_last_axis
    return False


def input_site(call: Call, probe: Probe) -> Site:
    """Where a layer with weights takes its input."""
    name = f"the input of {call.module or call.operation}"
    axis = probe.batch_axes.get(call.address, BatchAxis())
    return Site(name, call.address, True, axis, call.operation not in _CHANNELS_FIRST)


def output_site(name: str, call: Call, probe: Probe) -> Site:
    """Where a call gives its result."""
    return Site(name, call.address, False, probe.batch_axes[call.address], _has_channels_last(call))


def find_latent(probe: Probe, *, has_head: bool) -> Site | None:
    """The embedding: the input of the last layer with weights, or a backbone's own output."""
    if not has_head and probe.output and probe.output.address in probe.batch_axes:
        return output_site("the model's output", probe.output, probe)
    for call in probe.output.ancestry() if probe.output else ():
        if call.operation in WEIGHTED_OPERATIONS and call.operation != "addmm":
            return input_site(call, probe)
    gates = [c for c in probe.calls if c.operation in GATES and c.address in probe.batch_axes]
    return output_site(gates[-1].module or "the last gate", gates[-1], probe) if gates else None
