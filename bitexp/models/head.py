"""A model's final fully connected stack, and H_c on it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.borrow import as_input, as_logits, as_tensor, batches, class_indices, evaluating
from bitexp.errors import NotApplicableError
from bitexp.models.calls import Address, Call, StopForward, Trace, Watch, trace
from bitexp.modularity.hessian import (
    Linear,
    Step,
    class_correlations,
    mean_correlation,
)

_ELEMENTWISE = {
    *("relu", "tanh", "sigmoid", "gelu", "silu", "elu", "selu", "celu", "leaky_relu"),
    *("softplus", "mish", "hardtanh", "hardswish", "hardsigmoid"),
}
# In evaluation mode these change nothing; nor does a final log-softmax change the cross-entropy.
_TRANSPARENT = {"dropout", "flatten", "view", "reshape", "contiguous", "clone", "to", "squeeze"}


@dataclass(frozen=True)
class Head:
    """``modules`` names the linear layers whose weights and biases H_c covers."""

    start: Address
    steps: list[Step]
    modules: list[str]
    classes: int


def find_head(traced: Trace) -> Head:
    """The longest run of linear layers and elementwise activations that ends the model."""
    logits, call, chain = as_logits(traced.result), traced.output, []
    if call and call.operation == "log_softmax":
        call = call.source
    while call and len(call.shape) == 1:
        if _has_closed_form(call):
            chain.append(call)
        elif call.operation not in _TRANSPARENT or call.args[0].ndim != 2:
            break
        call = call.source
    while chain and chain[-1].operation != "linear":
        chain.pop()
    linears = [call for call in reversed(chain) if call.operation == "linear"]
    if not linears:
        last = f"; this one ends in {call.operation} ({call.module or 'forward'})" if call else ""
        raise NotApplicableError(
            f"H_c needs a model that ends in a plain fully connected layer{last}"
        )
    steps = [_step(call) for call in reversed(chain)]
    if len({step.weight.data_ptr() for step in steps if isinstance(step, Linear)}) < len(linears):
        raise NotApplicableError("H_c has no closed form for a linear layer that is used twice")
    # Some changes, such as assigning to a slice, are not calls that a trace can see.
    replayed = reduce(lambda values, step: step(values), steps, linears[0].args[0].detach())
    if not torch.allclose(replayed.log_softmax(1), logits.log_softmax(1), rtol=1e-3, atol=1e-4):
        raise NotApplicableError(
            "the model changes its last layers' values in a way that H_c cannot follow"
        )
    return Head(linears[0].address, steps, [call.module for call in linears], logits.shape[1])


def _has_closed_form(call: Call) -> bool:
    if call.operation == "linear":
        # A weight that is computed, as under weight norm, is not the layer's parameter.
        return isinstance(_linear_arguments(call)["weight"], nn.Parameter)
    if call.operation in ("mul", "div", "truediv"):
        return len(call.args) == 2 and (
            not isinstance(call.args[1], Tensor) or call.args[1].numel() == 1
        )
    return call.operation in _ELEMENTWISE


def _linear_arguments(call: Call) -> dict[str, Any]:
    return dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs


def _step(call: Call) -> Step:
    if call.operation != "linear":
        return partial(_apply, call)
    given = _linear_arguments(call)
    bias = given.get("bias")
    return Linear(given["weight"].detach(), None if bias is None else bias.detach())


def _apply(call: Call, values: Tensor) -> Tensor:
    return call.function(values, *call.args[1:], **call.kwargs)


def hessian_correlations(model: nn.Module, images: Any, labels: Any) -> tuple[np.ndarray, Head]:
    """The correlations of the classes' exact Hessian diagonals over the head's parameters."""
    pixels = as_tensor(images)
    head = find_head(trace(model, pixels))
    truth, inputs = class_indices(labels, len(pixels), head.classes), []

    def observe(address: Address, _: Any, args: tuple, *__: Any) -> None:
        if address == head.start:
            inputs.append(args[0])
            raise StopForward

    with evaluating(model), torch.no_grad():
        for span in batches(model, pixels):
            batch = as_input(model, pixels[span])
            with suppress(StopForward), Watch(observe):
                model(batch)
        values = torch.cat(inputs)
        return class_correlations(head.steps, values, truth.to(values.device)), head


def hessian_correlation(model: nn.Module, images: Any, labels: Any) -> float:
    """H_c: the mean correlation between classes of the cross-entropy's exact Hessian diagonal.

    It uses exactly the images given, and covers the model's final fully connected stack. High
    means that the classes rely on the same weights.
    """
    return mean_correlation(hessian_correlations(model, images, labels)[0])
