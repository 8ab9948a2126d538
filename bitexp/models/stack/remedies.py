"""Changes to training that might make a network more robust."""

from typing import NamedTuple

import torch
from torch import Tensor

# A node that hardly varies explains nothing, so falling silent is no way to escape the penalty.
VARIANCE_FLOOR = 0.01


class Remedies(NamedTuple):
    """Their strengths, of which 0 is none.

    ``adversarial_epsilon`` replaces half of each batch by FGSM images under the training loss.
    ``l1_penalty`` weighs the summed sizes of the input weights, and ``smearing_penalty`` weighs the
    function of that name.
    """

    adversarial_epsilon: float
    l1_penalty: float
    smearing_penalty: float


def smearing_penalty(hidden: Tensor, labels: Tensor) -> Tensor:
    """A differentiable stand-in for smearing, to add to a batch's loss with a weight near 0.1.

    It is the mean over nodes of the share of a node's variance that the class does not explain:
    1 - between / (total + 0.01). ``hidden`` is ``[image, node]``, with values of about unit size,
    and ``labels`` are whole numbers from 0. Leading axes are separate networks.

    >>> labels = torch.tensor([0, 0, 1, 1])
    >>> by_class, mixed = torch.tensor([-1.0, -1, 1, 1]), torch.tensor([-1.0, 1, -1, 1])
    >>> [round(float(smearing_penalty(node[:, None], labels)), 2) for node in (by_class, mixed)]
    [0.01, 1.0]
    """
    is_class = torch.nn.functional.one_hot(labels).to(hidden)
    centred = hidden - hidden.mean(dim=-2, keepdim=True)
    members = is_class.sum(dim=-2).clamp(min=1)[..., None]
    between = ((is_class.mT @ centred).square() / members).sum(dim=-2) / labels.shape[-1]
    total = centred.square().mean(dim=-2)
    return 1 - (between / (total + VARIANCE_FLOOR)).mean(dim=-1)
