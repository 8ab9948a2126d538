"""Two small forward passes that show what a model is, and whether it can be analysed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitexp.errors import InputError, ShapeError, one_line
from bitexp.models.calls import Address, Watch
from bitexp.models.tracing import Call, Tracer
from bitexp.models.wrappers import fixed_batch_size, main_output

_RANDOM_ABOVE, _BATCH_DEPENDENT_ABOVE = 1e-3, 0.02
_SHAPE_WORDS = (
    *("shape", "size", "dim", "channel", "height", "width"),
    *("guard failed", "unpack", "expected input"),
)


class BatchAxis(NamedTuple):
    """Where a value keeps its images. The axis may be merged with another, as in rows of tokens.

    If so, ``images_outermost`` says whether each image's rows lie together.
    """

    axis: int = 0
    merged: bool = False
    images_outermost: bool = True

    def images_first(self, values: Tensor, images: int) -> Tensor:
        """A view of the values with a row for each image."""
        if not self.merged:
            return values.movedim(self.axis, 0) if self.axis else values
        if self.images_outermost:
            return values.unflatten(self.axis, (images, -1)).movedim(self.axis, 0)
        return values.unflatten(self.axis, (-1, images)).movedim(self.axis + 1, 0)

    def shape_of_one(self, shape: tuple[int, ...], images: int) -> tuple[int, ...]:
        """What is left of a batch's shape for one image."""
        own = (shape[self.axis] // images,) if self.merged else ()
        return (*shape[: self.axis], *own, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Probe:
    """What the passes showed.

    ``result`` is the model's main output for ``inputs``, and ``output`` the call that made it.
    ``batch_axes`` has an entry for each call whose result has a part for each image.
    """

    inputs: Tensor
    calls: list[Call]
    batch_axes: dict[Address, BatchAxis]
    output: Call | None
    result: Tensor | None
    is_embedding: bool


def probe(network: nn.Module, example: Tensor) -> Probe:
    """Runs a network, which must be in evaluation mode, on a few of its inputs."""
    fixed = fixed_batch_size(network)
    first = example[torch.arange(fixed or 2) % len(example)]
    # The first image again, among other mates, of which two are the same.
    second = example[[0] + [-1] * ((fixed or 3) - 1)]
    with torch.no_grad(), _buffers_must_stay(network), _plain_errors(example):
        inputs = first.clone()
        tracer = Tracer(network, inputs)
        with tracer.recording():
            result, is_embedding = main_output(network(inputs))
        output = tracer.maker(result)
        with _AxisFinder(tracer.calls, len(first), len(second)) as finder:
            again, _ = main_output(network(second))
    if result is not None and again is not None and result.is_floating_point():
        _check_outputs(*(r.reshape(len(i), -1) for r, i in ((result, first), (again, second))))
    return Probe(first, tracer.calls, finder.axes, output, result, is_embedding)


def takes_one_image(network: nn.Module, found: Probe) -> bool:
    """Whether a batch of one gives the probe's outputs. ``.squeeze()`` and exports often do not."""
    try:
        with torch.no_grad():
            result: Any = main_output(network(found.inputs[:1].clone()))[0]
        expected = found.result.reshape(len(found.inputs), -1)[0]  # type: ignore[union-attr]
        return not _differ(expected, result.reshape(expected.shape), _RANDOM_ABOVE)
    except Exception:
        return False


class _AxisFinder(Watch):
    """Finds each call's batch axis as the one that has grown with the batch."""

    def __init__(self, calls: list[Call], images_before: int, images: int) -> None:
        super().__init__()
        self.axes: dict[Address, BatchAxis] = {}
        self._shapes = {call.address: call.shape for call in calls}
        self._images_before, self._images = images_before, images

    def call(self, address: Address, function: Callable, args: tuple, kwargs: dict) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and address in self._shapes:
            axis = self._batch_axis(self._shapes[address], result)
            if axis is not None:
                self.axes[address] = axis
        return result

    def _batch_axis(self, before: tuple[int, ...], values: Tensor) -> BatchAxis | None:
        images, shape = self._images, values.shape
        if images == self._images_before:
            return BatchAxis(shape.index(images)) if images in shape else None
        for axis, (old, new) in enumerate(zip(before, shape, strict=False)):
            if new and old * images == new * self._images_before:
                if new == images:
                    return BatchAxis(axis)
                # The last two images are the same, which shows how the rows are ordered.
                rows = BatchAxis(axis, merged=True).images_first(values, images)
                outermost = not _differ(rows[-1], rows[-2], _BATCH_DEPENDENT_ABOVE)
                return BatchAxis(axis, merged=True, images_outermost=outermost)
        return None


def _differ(first: Tensor, second: Tensor, share: float) -> bool:
    first, second = first.float(), second.float()
    return bool(first.numel() and (first - second).abs().max() > share * first.abs().max())


def _check_outputs(first: Tensor, second: Tensor) -> None:
    if not (first.isfinite().all() and second.isfinite().all()):
        raise InputError("the model's outputs hold NaN or infinity")
    rounding = max(_RANDOM_ABOVE, 4 * torch.finfo(first.dtype).eps)
    if len(second) > 2 and _differ(second[-1], second[-2], rounding):
        raise InputError(
            "even in evaluation mode, the model gives random outputs; call .eval() before "
            "exporting it, and turn off any dropout that ignores the mode"
        )
    if first.shape[1] != second.shape[1] or _differ(
        first[0], second[0], max(_BATCH_DEPENDENT_ABOVE, rounding)
    ):
        raise InputError(
            "an image's outputs are random, or depend on the rest of its batch, as under batch "
            "norm without running statistics"
        )


@contextmanager
def _buffers_must_stay(network: nn.Module) -> Iterator[None]:
    """Refuses a network that changes its buffers, and puts them back."""
    saved = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        changed = [
            (now, old) for now, old in saved if not torch.equal(now, old) and not old.isnan().any()
        ]
        for buffer, old in changed:
            buffer.data = old
    if changed:
        raise InputError(
            "even in evaluation mode, the model updates its buffers; call .eval() before "
            "exporting it, and turn off any observer that ignores the mode"
        )


@contextmanager
def _plain_errors(example: Tensor) -> Iterator[None]:
    """Turns whatever a model raises into one line. The shape is blamed only if the error does."""
    try:
        yield
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(
            f"the model cannot be called on images ({one_line(error)}); give it a forward method, "
            "or pass the network inside it"
        ) from error
    except Exception as error:
        if any(word in str(error).lower() for word in _SHAPE_WORDS):
            shape = tuple(example.shape[1:])
            raise ShapeError(
                f"the model cannot take images of shape {shape}: {one_line(error)}"
            ) from error
        raise InputError(f"the model fails on a batch of images: {one_line(error)}") from error
