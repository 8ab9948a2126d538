"""What surrounds a network in practice: compilation, replication, export, Lightning, outputs."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, jit, nn

from bitexp.errors import InputError
from bitexp.models.exports import move_graphs

_COMPILED_CHILD = "_orig_mod"
_LOGIT_NAMES = ("logits", "out", "output", "pred")
_EMBEDDING_NAMES = ("pooler_output", "image_embeds", "last_hidden_state")


def unwrapped(model: Any) -> nn.Module:
    """The network inside any ``torch.compile`` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"bitexp analyses PyTorch modules, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if compiled := [child for name, child in model.named_children() if name == _COMPILED_CHILD]:
        return unwrapped(compiled[0])
    if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
        raise InputError("TorchScript hides a model's calls; use the eager or the exported model")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the model has lazy layers that have no weights yet; run it once first")
    return model


def plain_path(path: str) -> str:
    """A module's path as it would be if no part of the model were compiled."""
    return ".".join(part for part in path.split(".") if part != _COMPILED_CHILD)


def placement(network: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and floating-point type that the network's inputs need."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def fixed_batch_size(network: nn.Module) -> int | None:
    """The one batch size that a model takes, if it was exported without a dynamic one."""
    if not isinstance(network, fx.GraphModule):
        return None
    inputs = [node.meta.get("val") for node in network.graph.find_nodes(op="placeholder")]
    size = inputs[0].shape[0] if inputs and isinstance(inputs[0], Tensor) else None
    return size if isinstance(size, int) else None


def copy_of(network: nn.Module) -> nn.Module:
    """A frozen copy that gradients can pass through, even if it is made in inference mode."""
    # Pruning and weight norm keep a computed weight, which deepcopy refuses.
    held = (value for module in network.modules() for value in vars(module).values())
    computed = {id(v): v.detach() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    with torch.inference_mode(False):
        return copy.deepcopy(network, computed).requires_grad_(False)


def moved_copy(network: nn.Module, device: str, dtype: torch.dtype) -> nn.Module:
    """A frozen copy on a device, in a floating-point type."""
    moved = copy_of(network)
    move_graphs(moved, torch.device(device), placement(network)[1], dtype)
    return moved.to(device, dtype)


def _do_nothing(*_: Any, **__: Any) -> None:
    """Stands in for a method that must not run."""


@contextmanager
def _silenced(modules: Sequence[nn.Module], method: str) -> Iterator[None]:
    """The modules' method does nothing for a while."""
    own = [(vars(module), vars(module).get(method)) for module in modules]
    try:
        for attributes, _ in own:
            attributes[method] = _do_nothing
        yield
    finally:
        for attributes, before in own:
            del attributes[method]
            if before is not None:
                attributes[method] = before


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """The network is switched, and each of its modules switched back, by their own methods.

    Lightning's ``self.log`` is silenced, so that a ``forward`` that logs adds nothing to a run.
    """
    modules = list(network.modules())
    loggers = [module for module in modules if hasattr(type(module), "log_dict")]
    # An export has its mode frozen in, and raises if it is told to switch.
    exports = [m for m in modules if isinstance(m, fx.GraphModule) and "train" in vars(m)]
    frozen = {id(inner) for export in exports for inner in export.modules()}
    modes = [(module, module.training) for module in modules if id(module) not in frozen]
    with _silenced(loggers, "log"):
        if not any(training for _, training in modes):
            yield
            return
        with _silenced(exports, "train"):
            try:
                network.eval()
                yield
            finally:
                # Parents come first, so each child can still differ from its parent.
                for module, training in modes:
                    if module.training != training:
                        module.train(training)


def main_output(outputs: Any) -> tuple[Tensor | None, bool]:
    """The tensor that a model's result stands for, and whether it is named as an embedding."""
    fields = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    if isinstance(fields, Mapping):
        for name in (*_LOGIT_NAMES, *_EMBEDDING_NAMES):
            if isinstance(fields.get(name), Tensor):
                return fields[name], name in _EMBEDDING_NAMES
        outputs = list(fields.values())
    # Of several unnamed tensors, any could be the logits.
    if isinstance(outputs, list | tuple):
        tensors = [item for item in outputs if isinstance(item, Tensor)]
        return (tensors[0] if len(tensors) == 1 else None), False
    return (outputs if isinstance(outputs, Tensor) else None), False
