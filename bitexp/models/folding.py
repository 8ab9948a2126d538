"""A faster copy of a network: batch norms folded into convolutions, in channels-last memory."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bitexp.models.calls import Address, Watch
from bitexp.models.exports import fold_graphs
from bitexp.models.layers import GATES
from bitexp.models.probing import Probe
from bitexp.models.tracing import Call
from bitexp.models.wrappers import copy_of, main_output


def folded(network: nn.Module, probe: Probe) -> nn.Module:
    """A copy that, checked on the probe's images, has the same bits and outputs.

    If there is no such copy, the network itself is returned. It is never changed.
    """
    pairs = _foldable(network, probe.calls)
    convolutions = sum(call.operation == "conv2d" for call in probe.calls)
    if probe.result is None or (convolutions < 2 and not pairs):
        return network
    try:
        candidate = _fold(network, pairs)
        signs, outputs = _behaviour(network, probe.inputs)
        new_signs, new_outputs = _behaviour(candidate, probe.inputs)
        flips = [(old != new).float().mean() for old, new in zip(signs, new_signs, strict=True)]
        alike = (new_outputs - outputs).abs().max() <= 1e-4 * outputs.abs().max()
    except Exception:
        # Users' models fail to copy or fold in many ways: pruning, weight norm, .view().
        return network
    return candidate if alike and all(share < 1e-3 for share in flips) else network


class _Signs(Watch):
    def __init__(self) -> None:
        super().__init__()
        self.signs: list[Tensor] = []

    def call(self, address: Address, function: Callable, args: tuple, kwargs: dict) -> Any:
        if address[0] in GATES:
            self.signs.append(args[0] > 0)
        return function(*args, **kwargs)


def _behaviour(network: nn.Module, inputs: Tensor) -> tuple[list[Tensor], Any]:
    with torch.no_grad(), _Signs() as watch:
        return watch.signs, main_output(network(inputs.clone()))[0]


def _fold(network: nn.Module, pairs: list[tuple[str, str]]) -> nn.Module:
    candidate = copy_of(network)
    with torch.inference_mode(False):
        for convolution, norm in pairs:
            layers: Any = candidate.get_submodule(convolution), candidate.get_submodule(norm)
            candidate.set_submodule(convolution, fuse_conv_bn_eval(*layers))
            candidate.set_submodule(norm, nn.Identity().eval())
        for module in candidate.modules():
            if type(module) is nn.Conv2d:
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        fold_graphs(candidate)
    return candidate


def _foldable(network: nn.Module, calls: list[Call]) -> list[tuple[str, str]]:
    """Batch norms that alone read a convolution's output, where each of the two is called once."""
    modules = dict(network.named_modules())
    uses = Counter(c.place.path for c in calls if c.operation in ("conv2d", "batch_norm"))
    readers = Counter(source for call in calls for source in call.inputs)
    pairs = [
        (call.source.place.path, call.place.path)
        for call in calls
        if call.operation == "batch_norm" and call.source and readers[call.source] == 1
    ]
    return [
        (convolution, norm)
        for convolution, norm in pairs
        if type(modules.get(convolution)) is nn.Conv2d
        and type(modules.get(norm)) is nn.BatchNorm2d
        and uses[convolution] == uses[norm] == 1
        and modules[norm].running_mean is not None
    ]
