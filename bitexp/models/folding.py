"""A faster copy of a convolutional model: batch norm folded, memory channels-last."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bitexp.borrow import logits_of
from bitexp.errors import InputError
from bitexp.models.calls import Trace, trace


def optimised(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy with the same ReLU calls and, checked on the example, the same logits.

    If the copy is not that, the model itself is returned. It is never changed.
    """
    if not any(type(module) is nn.Conv2d for module in model.modules()):
        return model
    original, example = trace(model, example), example[:2]
    try:
        folded = copy.deepcopy(model).eval().requires_grad_(False)
    except (RuntimeError, TypeError):
        return model
    for convolution, norm in _foldable(model, original):
        pair = folded.get_submodule(convolution), folded.get_submodule(norm)
        folded.set_submodule(convolution, fuse_conv_bn_eval(*pair))  # type: ignore[arg-type,type-var]
        folded.set_submodule(norm, nn.Identity())
    for module in folded.modules():
        if type(module) is nn.Conv2d:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    expected = logits_of(model, example)
    try:
        error = (logits_of(folded, example) - expected).abs().max()
    except (InputError, AttributeError):
        # Such as .view() on channels-last memory.
        return model
    return folded if error <= 1e-4 * expected.abs().max() else model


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
