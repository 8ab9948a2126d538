"""Normalisation inside the model, so that attacks see plain pixels in [0, 1]."""

from torch import Tensor, nn

from bitexp.borrow import placement


class Normalised(nn.Module):
    """``network((pixels - mean) / std)``, in the network's own precision."""

    def __init__(self, network: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        device = placement(network)[0]
        # As the first parameters, these make callers pass float32 even to a bfloat16 network.
        self.mean = nn.Parameter(mean.to(device), requires_grad=False)
        self.std = nn.Parameter(std.to(device), requires_grad=False)
        self.network, self.training = network, False

    def forward(self, pixels: Tensor) -> Tensor:
        # Channels-last input would break a network that calls .view(); a folded one converts it.
        values = ((pixels - self.mean) / self.std).contiguous()
        return self.network(values.to(placement(self.network)[1]))
