"""The one tap mechanism: watching a model's torch calls as they happen.

Module hooks miss functional and reused ReLUs, and never fire in exported models. A torch function
mode sees them all. A call is addressed by its operation and by how many such calls came before.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, jit, nn
from torch.overrides import TorchFunctionMode

from bitexp.borrow import probe
from bitexp.errors import InputError

Address = tuple[str, int]
Observer = Callable[[Address, Callable[..., Any], tuple, dict, Tensor], None]


def _operation(function: Any, args: tuple, kwargs: Any) -> str:
    """A name that is the same for a function, its in-place form and its exported form."""
    name = getattr(function, "__name__", "").partition(".")[0].strip("_")
    lowest = args[1] if len(args) > 1 else kwargs.get("min_val")
    return "relu" if name == "relu6" or (name == "hardtanh" and lowest == 0) else name


class StopForward(Exception):
    """Raised by an observer that has seen all that it needs."""


class Watch(TorchFunctionMode):
    """Tells the observer of every call that returns a tensor."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer
        self.counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if "input" in kwargs and not args:
                args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
            name = _operation(function, args, kwargs)
            self.counts[name] += 1
            self.observer((name, self.counts[name] - 1), function, args, kwargs, result)
        return result


@dataclass(frozen=True)
class Call:
    """``module`` is the path of the innermost module; ``source`` made the first argument."""

    address: Address
    module: str
    in_relu_module: bool
    shape: tuple[int, ...]
    function: Callable[..., Any] = field(repr=False)
    args: tuple = field(repr=False)
    kwargs: dict = field(repr=False)
    source: "Call | None" = field(repr=False)

    @property
    def operation(self) -> str:
        return self.address[0]


@dataclass(frozen=True)
class Trace:
    """The calls on values of each image; the one that made the model's result; and that result."""

    calls: list[Call]
    output: Call | None
    result: Any


def trace(model: nn.Module, example: Tensor) -> Trace:
    """The calls that the model makes on a few images."""
    if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
        raise InputError("TorchScript hides a model's calls; use the eager or the exported model")
    calls: list[Call] = []
    makers: dict[int, tuple[Call, Tensor]] = {}
    exported = _exported_modules(model)

    size = len(example[:2])

    def observe(address: Address, function: Any, args: tuple, kwargs: dict, result: Tensor) -> None:
        if not stack or result.shape[:1] != (size,):
            return
        module, kind = exported.get(address, stack[-1])
        source = makers.get(id(args[0]), (None,))[0] if args else None
        is_relu = kind.rpartition(".")[2] in ("ReLU", "ReLU6", "Hardtanh")
        shape = tuple(result.shape[1:])
        calls.append(Call(address, module, is_relu, shape, function, args, kwargs, source))
        # Holding the result keeps its id from being reused.
        makers[id(result)] = calls[-1], result

    with (
        _module_stack(model) as stack,
        Watch(observe),
    ):
        outputs = probe(model, example[:2])
    return Trace(calls, makers.get(id(outputs), (None,))[0], outputs)


@contextmanager
def _module_stack(model: nn.Module) -> Iterator[list[tuple[str, str]]]:
    """A list that holds the (path, type) of each module that is running."""
    stack: list[tuple[str, str]] = []

    def leave(*_: Any) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            entry = (path, type(module).__name__)
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *_, e=entry: stack.append(e))
            )
            hooks.enter_context(module.register_forward_hook(leave))
        yield stack


def _exported_modules(model: nn.Module) -> dict[Address, tuple[str, str]]:
    """An exported graph runs no modules, but it remembers where each call came from."""
    places: dict[Address, tuple[str, str]] = {}
    counts: Counter[str] = Counter()
    for prefix, module in model.named_modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "call_function" and node.meta.get("nn_module_stack"):
                name = _operation(node.target, node.args, node.kwargs)
                path, kind = list(node.meta["nn_module_stack"].values())[-1]
                path = f"{prefix}.{path.partition('@')[0]}".strip(".")
                places[name, counts[name]] = path, str(kind)
                counts[name] += 1
    return places
