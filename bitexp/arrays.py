"""Moving values between NumPy and torch, sharing memory where that is possible."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Tensor:
    """The values as a tensor that is cut off from any gradient."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def as_array(values: Any) -> np.ndarray:
    """The values as an array on the CPU. NumPy has no bfloat16, so that becomes float32."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
