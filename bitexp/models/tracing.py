"""The graph of a model's calls on a few images: what made each value, and in which module."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from bitexp.models.calls import Address, Watch, operation_of
from bitexp.models.wrappers import plain_path

WEIGHTED_OPERATIONS = ("linear", "conv1d", "conv2d", "conv3d", "matmul", "addmm")


class Place(NamedTuple):
    """A module: its path in the network, and the name of its class."""

    path: str
    kind: str


@dataclass(eq=False)
class Call:
    """One call that gave a tensor.

    In ``args`` and ``kwargs``, a tensor that an earlier call made is replaced by that call, so a
    trace holds no feature maps. ``shape`` is the result's, batch axis included.
    """

    address: Address
    place: Place
    shape: tuple[int, ...]
    from_images: bool
    function: Callable[..., Any] | None = field(default=None, repr=False)
    args: tuple = field(default=(), repr=False)
    kwargs: dict = field(default_factory=dict, repr=False)
    inputs: list["Call"] = field(default_factory=list, repr=False)

    @property
    def operation(self) -> str:
        """The function's name, such as ``linear``."""
        return self.address[0]

    @property
    def module(self) -> str:
        """The innermost module that was running, as users name it."""
        return plain_path(self.place.path)

    @property
    def source(self) -> "Call | None":
        """The call that made the first of its arguments that depend on the images."""
        return next((call for call in self.inputs if call.from_images), None)

    def ancestry(self) -> Iterator["Call"]:
        """This call, its source, that call's source, and so on back to the images."""
        call: Call | None = self
        while call:
            yield call
            call = call.source


class Tracer(Watch):
    """Records the calls of one forward pass in ``calls``."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._network = network
        self._makers: dict[int, tuple[weakref.ref, Call]] = {}
        self._running: list[tuple[Place, dict[str, list[Place]]]] = [(Place("", ""), {})]
        self._remember(images, Call(("images", 0), Place("", ""), tuple(images.shape), True))

    def maker(self, tensor: Any) -> Call | None:
        """The call that last made or changed a tensor."""
        reference, call = self._makers.get(id(tensor), (None, None))
        return call if reference is not None and reference() is tensor else None

    def _remember(self, tensor: Tensor, call: Call) -> None:
        self._makers[id(tensor)] = weakref.ref(tensor), call

    def call(self, address: Address, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Makes the call, and notes where its arguments came from."""
        result = function(*args, **kwargs)
        place, exported = self._running[-1]
        if exported.get(address[0]):
            place = exported[address[0]].pop()
        made = args[:1] if address[0] == "setitem" else _tensors_in(result)
        if made:
            inputs: list[Call] = []
            call = Call(address, place, tuple(made[0].shape), False, function, inputs=inputs)
            call.args = self._linked(args, inputs)
            call.kwargs = {name: self._linked(value, inputs) for name, value in kwargs.items()}
            call.from_images = any(each.from_images for each in inputs)
            self.calls.append(call)
            for tensor in made:
                self._remember(tensor, call)
        return result

    def _linked(self, value: Any, inputs: list[Call]) -> Any:
        """The value with its tensors replaced by their makers, which are added to ``inputs``."""
        if isinstance(value, list | tuple):
            return tuple(self._linked(item, inputs) for item in value)
        if maker := self.maker(value):
            inputs.append(maker)
        return maker or value

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Watches calls, and follows which module is running."""

        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as hooks:
            for path, module in self._network.named_modules():
                entry = Place(path, type(module).__name__), _exported_places(path, module)
                enter = module.register_forward_pre_hook(
                    lambda *_, entry=entry: self._running.append(entry)
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
            with self:
                yield


def _tensors_in(result: Any) -> list[Tensor]:
    items = result if isinstance(result, list | tuple) else [result]
    return [item for item in items if isinstance(item, Tensor)]


def _exported_places(prefix: str, module: nn.Module) -> dict[str, list[Place]]:
    """An export runs no modules, but knows where each call came from. The first call is last."""
    places = defaultdict(list)
    for node in reversed(module.graph.nodes) if isinstance(module, fx.GraphModule) else ():
        if node.op == "call_function":
            stack = list(node.meta.get("nn_module_stack", {}).values())
            path, kind = stack[-1] if stack else ("", "")
            path = f"{prefix}.{path.partition('@')[0]}".strip(".")
            place = Place(path, str(kind).rpartition(".")[2])
            places[operation_of(node.target, node.args, node.kwargs)].append(place)
    return places
