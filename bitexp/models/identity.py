"""Digests that tell models apart, so that none is answered from another's cache."""

from typing import Any

import torch
from torch import Tensor, nn

from bitexp.models.published import digest_code
from bitexp.models.tracing import Call
from bitexp.store import digest, digest_bytes


def _content(tensor: Tensor) -> Any:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()


def weights_digest(network: nn.Module) -> str:
    """A digest of the state dict's tensors, in the order of their names."""
    state = sorted(network.state_dict().items())
    return digest_bytes(*(_content(value) for _, value in state if isinstance(value, Tensor)))


def behaviour_digest(network: nn.Module, calls: list[Call]) -> str:
    """A digest of what the network does with its weights.

    The traced calls cover the way that the probe's images took. The modules' code and plain
    attributes cover branches that they did not take.
    """
    stored = {id(value): name for name, value in network.state_dict(keep_vars=True).items()}

    def described(value: Any) -> Any:
        if isinstance(value, Call):
            return value.address
        if isinstance(value, Tensor):
            return stored.get(id(value)) or digest_bytes(_content(value))
        if isinstance(value, tuple):
            return [described(item) for item in value]
        # Which device it is on makes no difference, and other objects print their addresses.
        is_plain = isinstance(value, int | float | str | slice | torch.dtype | None)
        return str(value) if is_plain else type(value).__name__

    graph = [
        [call.operation, described(call.args), {k: described(v) for k, v in call.kwargs.items()}]
        for call in calls
    ]
    return digest(graph, digest_code(network))
