"""Loading a file of weights into an architecture, leaving out no tensor that could matter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitexp.errors import InputError, listing, unknown
from bitexp.models.checkpoints import read_tensors

# Keys that only say "the weights are in here", which a selector may leave out.
_CONTAINERS = ("state_dict.", "model_state_dict.", "model.")
# Words in the names of losses, metrics and their states. These act on a network's outputs.
_SCORING = re.compile(
    r"(?<![a-z])(loss(es)?|lossfn|criteri(on|a)|metrics?|acc|accs|accuracy|accuracies|f1|auc|auroc"
    r"|precision|recall|confmat|confusion|(class|pos)_weights?)(?![a-z])"
    r"|\.(tp|fp|tn|fn|correct|total|mean_value|sum_value)$",
    re.IGNORECASE,
)


def split_selector(text: str) -> tuple[Path, str | None]:
    """``file.ckpt#student`` as the file and the network in it. A file's name may hold a ``#``."""
    file, mark, selector = text.rpartition("#")
    is_selector = bool(mark and file) and re.fullmatch(r"[\w.-]+", selector)
    if not is_selector or Path(text).expanduser().is_file():
        return Path(text).expanduser(), None
    return Path(file).expanduser(), selector


@dataclass(frozen=True)
class Weights:
    """The tensors of a file, or those of the part of it that ``selector`` names.

    ``is_verified`` says that the caller checks what is loaded against a digest, so that the file
    may hold other tensors too.
    """

    path: Path
    selector: str | None
    tensors: dict[str, Tensor]
    is_verified: bool = False

    @classmethod
    def read(cls, text: str | Path, *, is_verified: bool = False) -> "Weights":
        """Reads ``file`` or ``file#selector``."""
        path, selector = split_selector(str(text))
        if not path.is_file():
            raise InputError(f"there is no weights file {text}")
        stored = read_tensors(path)
        tensors = {_uncompiled(name): tensor for name, tensor in stored.items()}
        if len(tensors) < len(stored):
            raise InputError(f"{path} holds a network both compiled and not; save one alone")
        tensors = _selected(tensors, selector) if selector else tensors
        return cls(path, selector, tensors, is_verified)

    def load_into(self, model: nn.Module, *, aliases: Mapping[str, str] | None = None) -> bool:
        """Loads every weight, and returns whether the model's head had to be replaced.

        The names may have a prefix, and the head any number of classes. A selected network may
        have no head. ``aliases`` maps other names that a file may use to the model's own.
        """
        own_names = {_uncompiled(name): name for name in model.state_dict()}
        names = {**(aliases or {}), **own_names}
        prefixes = _network_prefixes(self.tensors, names)
        inside, outside = _divided(self.tensors, prefixes[0], names)
        replaced = _fit_head(model, inside, may_be_absent=self.selector is not None)
        self._check_nothing_is_lost(inside, outside, prefixes, _head(model)[1].weight.shape[0])
        expected = model.state_dict()
        faults = [
            name
            for name in expected | inside
            if not name.endswith("num_batches_tracked")
            and (
                name not in expected
                or name not in inside
                or expected[name].shape != inside[name].shape
            )
        ]
        if faults:
            raise InputError(
                f"{self.path} does not fit this --model; it differs at {listing(faults)}. For a "
                "changed architecture, give an MLflow model"
            )
        model.load_state_dict(inside, strict=False)
        return replaced

    def _check_nothing_is_lost(
        self,
        inside: dict[str, Tensor],
        outside: dict[str, Tensor],
        prefixes: list[str],
        classes: int,
    ) -> None:
        # A module that was registered under two names is saved twice, as one piece of memory.
        loaded = {(tensor.data_ptr(), tensor.shape) for tensor in inside.values()}
        lost = [
            name
            for name, tensor in outside.items()
            if (tensor.data_ptr(), tensor.shape) not in loaded
            and not _is_bookkeeping(name, outside, classes)
        ]
        if not lost or self.is_verified:
            return
        selectors = [_as_selector(prefix) for prefix in prefixes if prefix]
        if any(name.startswith(tuple(prefixes[1:])) for name in lost) and selectors:
            raise InputError(
                f"{self.path} holds several networks ({listing(selectors)}); choose one, as in "
                f"{self.path}#{selectors[-1]}"
            )
        remedy = "give an MLflow model"
        if prefixes[0]:
            remedy += f", or leave them out with {self.path}#{selectors[0]}"
        if any(re.search(r"mean$|std$", name) and "running_" not in name for name in lost):
            remedy += " (give a stored normalisation as --mean and --std)"
        raise InputError(
            f"{self.path} holds tensors that this --model has no place for ({listing(lost)}); "
            + remedy
        )


def load_weights(model: nn.Module, file: str | Path) -> bool:
    """Loads ``file`` or ``file#selector``, and returns whether the head had to be replaced."""
    return Weights.read(file).load_into(model)


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _as_selector(prefix: str) -> str:
    return (prefix.removeprefix("state_dict.") or prefix).rstrip(".")


def _selected(tensors: dict[str, Tensor], selector: str) -> dict[str, Tensor]:
    for container in ("", *_CONTAINERS):
        prefix = _uncompiled(f"{container}{selector.rstrip('.')}.")
        if chosen := {name: value for name, value in tensors.items() if name.startswith(prefix)}:
            return chosen
    parts = {name.removeprefix("state_dict.").partition(".")[0] for name in tensors}
    raise unknown("part of the weights file", selector, sorted(parts))


def _own_name(name: str, names: Mapping[str, str]) -> str | None:
    """The model's name for a stored tensor. DataParallel may have wrapped any part of it."""
    return names.get(name) or names.get(f".{name}".replace(".module.", ".")[1:])


def _network_prefixes(tensors: dict[str, Tensor], names: Mapping[str, str]) -> list[str]:
    """The prefix under which most of the model is found, then those of any other copies."""
    found: dict[str, set[str]] = {"": set()}
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        for start in starts:
            if own_name := _own_name(name[start:], names):
                found.setdefault(name[:start], set()).add(own_name)
    best, *others = sorted(found, key=lambda prefix: (-len(found[prefix]), len(prefix)))
    copies = [prefix for prefix in others if 2 * len(found[prefix]) > len(found[best])]
    # "student." and "student.module." are one network.
    wrapped = {f"{prefix}module." for prefix in (best, *copies)}
    return [best, *(prefix for prefix in copies if prefix not in wrapped)]


def _divided(
    tensors: dict[str, Tensor], prefix: str, names: Mapping[str, str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors in the model's layers, by its names for them, and the rest by the file's."""
    layers = {name.partition(".")[0] for name in names}
    inside, outside = {}, {}
    for name, tensor in tensors.items():
        short = name.removeprefix(prefix)
        short = _own_name(short, names) or short.removeprefix("module.")
        in_layers = short in names.values() or short.partition(".")[0] in layers
        if name.startswith(prefix) and in_layers and short not in inside:
            inside[short] = tensor
        else:
            outside[name] = tensor
    return inside, outside


def _is_bookkeeping(name: str, tensors: dict[str, Tensor], classes: int) -> bool:
    """Whether a tensor beside the network is a counter, or belongs to a loss or a metric."""
    tensor = tensors[name]
    is_counter = tensor.ndim == 0 and not tensor.is_floating_point()
    # A loss keeps one weight for each class. A layer would have a matrix, or a bias too.
    is_class_weights = (
        name.endswith(("weight", "weights"))
        and tensor.shape == (classes,)
        and name.removesuffix("weight") + "bias" not in tensors
    )
    return is_counter or is_class_weights or bool(_SCORING.search(name))


def _head(model: nn.Module) -> tuple[str, Any]:
    """The last layer that has a matrix of weights, with the prefix of its tensors' names."""
    layers = [
        (f"{name}." if name else "", layer)
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "weight", None), Tensor) and layer.weight.ndim > 1
    ]
    if not layers:
        raise InputError("this --model has no layer that could take weights from a file")
    return layers[-1]


def _fit_head(model: nn.Module, tensors: dict[str, Tensor], *, may_be_absent: bool) -> bool:
    """Gives the last layer the file's classes. In the file it may sit in a Sequential."""
    prefix, head = _head(model)
    stored = [name for name in tensors if name.startswith(prefix)]
    if not stored and may_be_absent and isinstance(head, nn.Linear):
        parent, _, child = prefix.rstrip(".").rpartition(".")
        setattr(model.get_submodule(parent), child, nn.Identity())
        return True
    matrices = [name for name in stored if name.endswith("weight")]
    if len(matrices) != 1 or tensors[matrices[0]].ndim < 2:
        return False
    stored_prefix = matrices[0].removesuffix("weight")
    for part in ("weight", "bias"):
        if stored_prefix + part in tensors:
            tensors[prefix + part] = tensors.pop(stored_prefix + part)
    before, after = len(head.weight), len(tensors[prefix + "weight"])
    if before != after:
        _change_classes(model, tensors, before, after)
    return before != after or stored_prefix != prefix


def _change_classes(model: nn.Module, tensors: dict[str, Tensor], before: int, after: int) -> None:
    """Resizes the head, and any other that changed with it, as a distilled network's does."""
    for name, parameter in model.named_parameters():
        stored = tensors.get(name)
        if (
            stored is not None
            and parameter.shape[:1] == (before,)
            and stored.shape == (after, *parameter.shape[1:])
        ):
            parameter.data = parameter.new_empty(stored.shape)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.out_features = len(layer.weight)
        elif isinstance(layer, nn.Conv2d):
            layer.out_channels = len(layer.weight)
        if getattr(layer, "num_classes", None) == before:
            vars(layer)["num_classes"] = after
