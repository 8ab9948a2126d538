"""Running convolutions and linear layers on a CPU with their weights laid out once for oneDNN.

torch lays out every weight again for each call, which for a few images costs a tenth of the time.
It also gives matrix products to MKL, which on AMD's CPUs is less than half as fast.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bitexp.models.tracing import Call

# Below this many weights, a convolution's set-up costs more than it saves.
_LARGE_LINEAR = 2**14
_CONVOLUTIONS = (functional.conv2d, torch.ops.aten.conv2d.default)
_LINEARS = (functional.linear, torch.ops.aten.linear.default)


def has_kernels_for(dtype: torch.dtype) -> bool:
    """Whether oneDNN has fast kernels for a type on this CPU. Emulated bfloat16 is slow."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return (
            torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return dtype == torch.float32


def has_token_layers(calls: list[Call]) -> bool:
    """Whether linear layers run on many tokens an image, as in a transformer or ConvNeXt."""
    return any(call.operation == "linear" and math.prod(call.shape[:-1]) > 32 for call in calls)


class _Geometry(NamedTuple):
    """In the order that oneDNN's operations take."""

    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int


def _geometry(stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> _Geometry:
    """From the arguments of ``conv2d``, each of which may be one number for both axes."""
    both = [[x, x] if isinstance(x, int) else [x[0], x[-1]] for x in (padding, stride, dilation)]
    return _Geometry(both[0], both[1], both[2], groups)


class _Convolution:
    """One layer, whose weights are laid out when it first runs."""

    def __init__(self, weight: Tensor, geometry: _Geometry) -> None:
        self._weight, self._geometry = weight.detach(), geometry
        self._packed: Tensor | None = None
        self._mirror: _Convolution | None = None

    def __call__(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        values, operations = values.contiguous(memory_format=torch.channels_last), torch.ops.mkldnn
        if self._packed is None:
            self._packed = operations._reorder_convolution_weight(
                self._weight, *self._geometry, values.shape
            )
        return operations._convolution_pointwise(
            values, self._packed, bias, *self._geometry, "none", [], ""
        )

    def backward(self, upstream: Tensor, shape: torch.Size) -> Tensor:
        """The gradient by an input of that shape. Without strides it is a convolution itself."""
        (padding, stride, dilation, groups), weight = self._geometry, self._weight
        rest = [side - 1 - pad for side, pad in zip(weight.shape[2:], padding, strict=True)]
        if (stride, dilation, groups) == ([1, 1], [1, 1], 1) and min(rest) >= 0:
            if self._mirror is None:
                self._mirror = _Convolution(weight.transpose(0, 1).flip(2, 3), _geometry(1, rest))
            return self._mirror(upstream)
        like = torch.empty(shape, dtype=upstream.dtype, memory_format=torch.channels_last)
        only_the_input = [True, False, False]
        return torch.ops.aten.convolution_backward(
            upstream,
            like,
            weight,
            None,
            stride,
            padding,
            dilation,
            False,
            [0],
            groups,
            only_the_input,
        )[0]


class _WithGradient(torch.autograd.Function):
    """A layer as a step of autograd's graph. Only its input gets a gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor, bias: Tensor | None, layer: _Convolution) -> Tensor:
        context.layer, context.shape = layer, values.shape
        return layer(values, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.layer.backward(upstream, context.shape), None, None


class PackedLayers:
    """The layers of a network whose weights no longer change.

    Convolutions give channels-last results, so they are taken only ``with_convolutions``.
    """

    def __init__(self, network: nn.Module, *, with_convolutions: bool) -> None:
        # Holding the parameters keeps their ids from being used again.
        self._parameters = {id(parameter): parameter for parameter in network.parameters()}
        self._with_convolutions = with_convolutions
        self._layers: dict[tuple[int, str], _Convolution] = {}

    def in_use(self) -> TorchFunctionMode:
        """A context in which the network's calls reach these layers."""
        return _Diverted(self)

    def call(self, function: Any, args: tuple) -> Tensor:
        """The result of a convolution or a linear layer, by the faster way if there is one."""
        values, weight, bias, *options = (*args, None) if len(args) == 2 else args
        is_fixed = all(each is None or id(each) in self._parameters for each in (weight, bias))
        if not (is_fixed and values.dtype == weight.dtype and values.numel()):
            return function(*args)
        if function in _LINEARS:
            if values.ndim < 3 or weight.ndim != 2 or weight.numel() < _LARGE_LINEAR:
                return function(*args)
            # A column of pixels in channels-last memory is the matrix of tokens: nothing is copied.
            column = values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2)
            result = self._convolve(column, weight, bias, _geometry())
            return result.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1).contiguous()
        has_named_padding = any(isinstance(option, str) for option in options)
        if not self._with_convolutions or values.ndim != 4 or has_named_padding:
            return function(*args)
        return self._convolve(values, weight, bias, _geometry(*options))

    def _convolve(
        self, values: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry
    ) -> Tensor:
        key = id(weight), repr(geometry)
        if key not in self._layers:
            kernel = weight if weight.ndim == 4 else weight[:, :, None, None]
            self._layers[key] = _Convolution(kernel, geometry)
        layer, bias = self._layers[key], None if bias is None else bias.detach()
        if values.requires_grad:
            return _WithGradient.apply(values, bias, layer)
        return layer(values, bias)


class _Diverted(TorchFunctionMode):
    def __init__(self, layers: PackedLayers) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (function in _CONVOLUTIONS or function in _LINEARS) and not kwargs:
            return self._layers.call(function, args)
        return function(*args, **kwargs or {})
