"""A faster copy of a convolutional model: batch norm folded, memory channels-last."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bitexp.borrow import probe
from bitexp.models.allocator import keep_feature_maps_in_heap
from bitexp.models.calls import Address, Trace, Watch, trace


def optimised(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy that, checked on the example, has the same bits and logits.

    If there is no such copy, the model itself is returned. It is never changed.
    """
    if not any(type(module) is nn.Conv2d for module in model.modules()):
        return model
    keep_feature_maps_in_heap()
    pairs, (signs, logits) = _foldable(model, trace(model, example)), _behaviour(model, example)
    try:
        with torch.inference_mode(False):
            folded = _folded(model, pairs)
        new_signs, new_logits = _behaviour(folded, example)
        flips = [(old != new).float().mean() for old, new in zip(signs, new_signs, strict=True)]
        alike = (new_logits - logits).abs().max() <= 1e-4 * logits.abs().max()
    except Exception:
        # Users' models fail to copy or fold in many ways: pruning, weight norm, .view().
        return model
    return folded if alike and all(share < 1e-3 for share in flips) else model


def _behaviour(model: nn.Module, example: Tensor) -> tuple[list[Tensor], Any]:
    signs = []

    def observe(address: Address, *call: Any) -> None:
        if address[0] == "relu":
            signs.append(call[-1] > 0)

    with Watch(observe):
        return signs, probe(model, example[:2])


def _folded(model: nn.Module, pairs: list[tuple[str, str]]) -> nn.Module:
    folded = copy.deepcopy(model).eval().requires_grad_(False)
    for convolution, norm in pairs:
        layers: Any = folded.get_submodule(convolution), folded.get_submodule(norm)
        folded.set_submodule(convolution, fuse_conv_bn_eval(*layers))
        folded.set_submodule(norm, nn.Identity())
    for module in folded.modules():
        if type(module) is nn.Conv2d:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return folded


def _foldable(model: nn.Module, traced: Trace) -> list[tuple[str, str]]:
    """Batch norms that take a convolution's output, where each of the two is called once."""
    called = [c.module for c in traced.calls if c.operation in ("conv2d", "batch_norm")]
    kinds = {path: type(module) for path, module in model.named_modules()}
    readers = [id(call.source) for call in traced.calls]
    return [
        (call.source.module, call.module)
        for call in traced.calls
        if call.operation == "batch_norm"
        and call.source
        and (kinds.get(call.source.module), kinds.get(call.module)) == (nn.Conv2d, nn.BatchNorm2d)
        and called.count(call.source.module) == called.count(call.module) == 1
        and readers.count(id(call.source)) == 1
        and model.get_submodule(call.module).running_mean is not None
    ]
