"""Telling a network's main path from its side branches, such as squeeze-and-excite gates."""

import math
from itertools import islice

from bitexp.models.tracing import Call

_COMBINING = ("mul", "add", "imul", "iadd", "rmul", "radd")
_SPREADING = ("expand", "expand_as", "repeat", "broadcast_to")
_POOLING = ("adaptive_avg_pool2d", "avg_pool2d", "mean")
# A squeeze-and-excite branch is a handful of calls long.
_LONGEST_BRANCH = 12


def main_path(calls: list[Call], output: Call | None) -> set[Call]:
    """The calls whose values reach the output other than as a summary that rescales a map.

    If the output cannot be followed back to the images, every call counts.
    """
    if output is None or not output.from_images:
        return set(calls)
    found, waiting = {output}, [output]
    while waiting:
        for call in _main_inputs(waiting.pop()):
            if call not in found:
                found.add(call)
                waiting.append(call)
    return found


def _main_inputs(call: Call) -> list[Call]:
    inputs = [each for each in call.inputs if each.from_images]
    if call.operation in _COMBINING and len(inputs) == 2:
        for kept, other in (inputs, inputs[::-1]):
            if _own_size(other) < _own_size(kept) or _is_pooled_from(other, kept):
                return [kept]
    return inputs


def _own_size(call: Call) -> int:
    """How many values a result has before it is repeated to fill a larger shape."""
    unspread = next(each for each in call.ancestry() if each.operation not in _SPREADING)
    return math.prod(unspread.shape)


def _is_pooled_from(summary: Call, feature_map: Call) -> bool:
    """Finds the branches that size cannot, on a map that has shrunk to one pixel."""
    return math.prod(feature_map.shape[2:]) == 1 and any(
        call.operation in _POOLING and call.source is feature_map
        for call in islice(summary.ancestry(), _LONGEST_BRANCH)
    )
