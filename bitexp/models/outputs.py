"""What a model's output is: logits, probabilities or an embedding."""

from itertools import takewhile

from torch import nn

from bitexp.errors import InputError, NotApplicableError
from bitexp.models.layers import GATES
from bitexp.models.probing import Probe
from bitexp.models.tracing import WEIGHTED_OPERATIONS

_HEAD_NAMES = ("fc", "classifier", "head", "heads")
_SQUASHING = {"tanh", "sigmoid"}


def is_embedding(network: nn.Module, probe: Probe) -> bool:
    """Whether the output is a hidden layer's values, and not logits.

    A gate after the last weights does not settle it, since SqueezeNet's logits pass a ReLU. A
    removed head beside it does, and so does a layer norm or a residual connection.
    """
    sides = () if probe.result is None else probe.result.shape[1:]
    if probe.is_embedding or sum(side > 1 for side in sides) > 1:
        return True
    ancestry = probe.output.ancestry() if probe.output else ()
    tail = list(takewhile(lambda call: call.operation not in WEIGHTED_OPERATIONS, ancestry))
    operations = {call.operation for call in tail}
    if "layer_norm" in operations:
        return True
    has_residual = any(
        call.operation in ("add", "iadd")
        and len(call.shape) > 2
        and sum(each.from_images for each in call.inputs) == 2
        for call in tail
    )
    if (operations & set(GATES)) - _SQUASHING:
        return has_residual or _head_was_removed(network)
    return has_residual and _head_was_removed(network)


def _head_was_removed(network: nn.Module) -> bool:
    """Whether some part has no classes in timm's way, or a head that ends in ``nn.Identity``."""
    return any(
        getattr(module, "num_classes", None) == 0
        or (path.rpartition(".")[2] in _HEAD_NAMES and _ends_in_identity(module))
        for path, module in network.named_modules()
    )


def _ends_in_identity(head: nn.Module) -> bool:
    while isinstance(head, nn.Sequential) and len(head):
        head = head[-1]
    return isinstance(head, nn.Identity)


def count_logits(probe: Probe) -> int:
    """The number of classes, which is two for a single logit. Probabilities are refused."""
    if probe.result is None or not probe.result.is_floating_point():
        raise NotApplicableError(
            "the model must return logits of shape (images, classes): as one tensor, or under the "
            "name 'logits'"
        )
    rows = probe.result.reshape(len(probe.inputs), -1).float()
    is_squashed = bool(probe.output and probe.output.operation in _SQUASHING)
    if rows.shape[1] == 1:
        are_probabilities = is_squashed
    else:
        # The dropout paper's sigmoid outputs can sum to one by chance.
        sum_to_one = rows.min() >= 0 and (rows.sum(dim=1) - 1).abs().max() < 1e-3
        are_probabilities = bool(sum_to_one) and not is_squashed
    if are_probabilities:
        last = "sigmoid" if is_squashed else "softmax"
        raise InputError(
            f"the model returns probabilities; remove its {last}, so that it returns logits"
        )
    return max(rows.shape[1], 2)
