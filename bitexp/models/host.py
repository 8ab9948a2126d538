"""Settings of the whole process that a model needs while it runs. None outlives its use."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from bitexp.contexts import Shared


@contextmanager
def _true_float32(*operations: Any) -> Iterator[None]:
    """Bits depend on signs, which TF32's and bfloat16's shorter products would flip."""
    before = [(operation, operation.fp32_precision) for operation in operations]
    shortened = [(operation, old) for operation, old in before if old not in ("none", "ieee")]
    try:
        for operation, _ in shortened:
            operation.fp32_precision = "ieee"
        yield
    finally:
        for operation, old in shortened:
            operation.fp32_precision = old


_backends: Any = torch.backends
TRUE_FLOAT32 = {
    "cpu": Shared(partial(_true_float32, _backends.mkldnn.matmul, _backends.mkldnn.conv)),
    "cuda": Shared(
        partial(_true_float32, _backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)
    ),
}
_UNCOMPILED = Shared(partial(torch.compiler.set_stance, "force_eager"))


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Models run as they are written: in their own precision, and not compiled."""
    with ExitStack() as contexts:
        if device.type in TRUE_FLOAT32:
            contexts.enter_context(TRUE_FLOAT32[device.type])
            contexts.enter_context(torch.autocast(device.type, enabled=False))
        # The compiler takes a second to import, and nothing is compiled until it has been.
        if "torch._dynamo" in sys.modules:
            contexts.enter_context(_UNCOMPILED)
        yield
