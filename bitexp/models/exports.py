"""Exported (pt2) models, whose graphs have their devices, types and batch norms written in."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_aten = torch.ops.aten


def move_graphs(
    network: nn.Module, device: torch.device, old: torch.dtype, new: torch.dtype
) -> None:
    """Moves what ``Module.to`` does not: a graph's constants, and its devices and types."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        return new if value is old else value

    for export in _graphs_in(network):
        for node in export.graph.nodes:
            # A new tensor's type is left out of the graph if it is the default one.
            if "device" in node.kwargs and getattr(node.meta.get("val"), "dtype", None) is old:
                node.update_kwarg("dtype", old)
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
        export.recompile()
        for module in export.modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):
                    setattr(module, name, value.to(device, moved(value.dtype)))


def fold_graphs(network: nn.Module) -> None:
    """Folds each batch norm into the convolution that only it reads, in channels-last memory."""
    for export in _graphs_in(network):
        for node in export.graph.find_nodes(op="call_function", target=_aten.conv2d.default):
            weight = _stored(export, node.args[1])
            if weight is None:
                continue
            (reader, *others), bias = node.users, _stored(export, _bias_of(node))
            if not others and _is_fixed_norm(export, reader):
                scale, shift, mean, variance = (_stored(export, arg) for arg in reader.args[1:5])
                weight, bias = fuse_conv_bn_weights(
                    weight, bias, mean, variance, reader.args[7], scale, shift
                )
                reader.replace_all_uses_with(node)
                export.graph.erase_node(reader)
            own = weight.to(memory_format=torch.channels_last), bias
            node.args = (node.args[0], *_as_nodes(export, node, own), *node.args[3:])
        export.recompile()


def _graphs_in(network: nn.Module) -> list[fx.GraphModule]:
    return [module for module in network.modules() if isinstance(module, fx.GraphModule)]


def _bias_of(convolution: fx.Node) -> Any:
    return convolution.args[2] if len(convolution.args) > 2 else None


def _stored(export: fx.GraphModule, node: Any) -> Any:
    """The tensor that a node fetches, or ``None`` if it computes one."""
    if not (isinstance(node, fx.Node) and node.op == "get_attr"):
        return None
    owner, _, name = str(node.target).rpartition(".")
    return getattr(export.get_submodule(owner), name)


def _is_fixed_norm(export: fx.GraphModule, node: fx.Node) -> bool:
    is_norm = node.target is _aten.batch_norm.default and not node.args[5]
    return is_norm and all(_stored(export, each) is not None for each in node.args[1:5])


def _as_nodes(export: fx.GraphModule, reader: fx.Node, tensors: tuple) -> list[fx.Node | None]:
    """Stores tensors in the export, and fetches them just before the node that reads them."""
    nodes: list[fx.Node | None] = []
    for role, tensor in zip(("weight", "bias"), tensors, strict=True):
        name = f"folded_{reader.name}_{role}"
        if tensor is not None:
            export.register_parameter(name, nn.Parameter(tensor.detach(), requires_grad=False))
        with export.graph.inserting_before(reader):
            nodes.append(None if tensor is None else export.graph.get_attr(name))
    return nodes
