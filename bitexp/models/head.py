"""A model's final fully connected stack, as the steps whose Hessian H_c takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.errors import NotApplicableError
from bitexp.models.layers import Site, input_site
from bitexp.models.probing import Probe
from bitexp.models.tracing import Call
from bitexp.modularity.hessian import Linear, Step, class_correlations

_ELEMENTWISE = {
    *("relu", "tanh", "sigmoid", "gelu", "silu", "elu", "selu", "celu", "leaky_relu"),
    *("softplus", "mish", "hardtanh", "hardswish", "hardsigmoid"),
}
_SCALING = ("mul", "div", "truediv")
# In evaluation mode these change nothing; nor does a final log-softmax change the cross-entropy.
_TRANSPARENT = {"dropout", "flatten", "view", "reshape", "contiguous", "clone", "to", "squeeze"}
_CANNOT_FOLLOW = "the model changes its last layers' values in a way that H_c cannot follow"


@dataclass(frozen=True)
class Head:
    """``start`` is its input. ``modules`` names the linear layers whose weights H_c covers."""

    start: Site
    steps: list[Step]
    modules: list[str]

    def correlations(self, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The correlations between the classes' Hessian diagonals, given the head's inputs."""
        values = self._placed(inputs)
        return class_correlations(self.steps, values, torch.tensor(labels, device=values.device))

    def check(self, inputs: np.ndarray, logits: Tensor) -> None:
        """Refuses a head that does not give the model's logits, since a trace can miss a change."""
        replayed = reduce(lambda values, step: step(values), self.steps, self._placed(inputs))
        expected = logits.to(replayed).log_softmax(1)
        slack = max(1e-4, 8 * torch.finfo(logits.dtype).eps) * (1 + expected.abs().max())
        if (
            replayed.shape != logits.shape
            or (replayed.log_softmax(1) - expected).abs().max() > slack
        ):
            raise NotApplicableError(_CANNOT_FOLLOW)

    def _placed(self, inputs: np.ndarray) -> Tensor:
        first: Any = self.steps[0]
        return torch.from_numpy(inputs).to(first.weight)


def find_head(probe: Probe) -> Head:
    """The longest run of linear layers and elementwise activations that ends the model."""
    chain, call = [], probe.output
    if call and call.operation == "log_softmax":
        call = call.source
    while call and len(call.shape) == 2:
        if _has_closed_form(call):
            chain.append(call)
        elif call.operation not in _TRANSPARENT or not call.source or len(call.source.shape) != 2:
            break
        call = call.source
    while chain and chain[-1].operation != "linear":
        chain.pop()
    linears = [call for call in reversed(chain) if call.operation == "linear"]
    if not linears and call and call.operation == "setitem":
        raise NotApplicableError(_CANNOT_FOLLOW)
    if not linears:
        last = f"; this one ends in {call.operation} ({call.module or 'forward'})" if call else ""
        raise NotApplicableError(
            f"H_c needs a model that ends in a plain fully connected layer{last}"
        )
    if len({id(_linear_arguments(call)["weight"]) for call in linears}) < len(linears):
        raise NotApplicableError("H_c has no closed form for a linear layer that is used twice")
    steps = [_step(call) for call in reversed(chain)]
    return Head(input_site(linears[0], probe), steps, [call.module for call in linears])


def _has_closed_form(call: Call) -> bool:
    if call.operation == "linear":
        # A weight that is computed, as under weight norm, is not the layer's parameter.
        given = _linear_arguments(call)
        return isinstance(given["weight"], nn.Parameter) and not isinstance(given.get("bias"), Call)
    if call.operation in _SCALING and len(call.args) == 2:
        factor = call.args[1]
        return factor.numel() == 1 if isinstance(factor, Tensor) else not isinstance(factor, Call)
    return call.operation in _ELEMENTWISE


def _linear_arguments(call: Call) -> dict[str, Any]:
    return dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs


def _step(call: Call) -> Step:
    if call.operation != "linear":
        others = [_constant(each) if isinstance(each, Tensor) else each for each in call.args[1:]]
        return partial(_apply, call.function, others, call.kwargs)  # type: ignore[arg-type]
    given = _linear_arguments(call)
    bias = given.get("bias")
    return Linear(_constant(given["weight"]), None if bias is None else _constant(bias))


def _constant(parameter: Tensor) -> Tensor:
    """Second derivatives need at least float32."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))


def _apply(function: Callable[..., Tensor], others: list, kwargs: dict, values: Tensor) -> Tensor:
    return function(values, *others, **kwargs)
