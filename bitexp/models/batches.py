"""How many images a model gets at once: as many as run fast and fit, and fewer if they do not."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from bitexp.devices import free_memory, is_out_of_memory
from bitexp.errors import InputError
from bitexp.models.probing import Probe

R = TypeVar("R")

# Batches that stay in a CPU's cache, or that keep a GPU busy.
_CPU_BATCH_VALUES = 4 * 3 * 224 * 224
_GPU_BATCH_VALUES = 16 * _CPU_BATCH_VALUES
# The rest is left for gradients, workspaces and other programs.
_SHARE_OF_FREE_MEMORY = 0.5


def room_for_a_batch(device: torch.device) -> int:
    """The bytes that one batch may take."""
    return int(free_memory(device) * _SHARE_OF_FREE_MEMORY)


def fitting_batch(probe: Probe, device: torch.device) -> int:
    """The batch that runs fast on a device, or the one whose activations fit if that is smaller."""
    values = _CPU_BATCH_VALUES if device.type == "cpu" else _GPU_BATCH_VALUES
    # Flat rows grow into no feature maps, so more of them fit.
    values *= 4 if probe.inputs.ndim == 2 else 1
    # A gradient may keep every value that the pass makes.
    made = sum(math.prod(call.shape) for call in probe.calls if call.from_images)
    bytes_each = max(1, made * probe.inputs.element_size() // len(probe.inputs))
    fitting = room_for_a_batch(device) // bytes_each
    return max(2, min(values // probe.inputs[0].numel(), fitting))


class Batches:
    """Runs work on at most ``size`` items at a time, and halves that when memory runs out."""

    def __init__(self, size: int, device: torch.device, item: str = "image") -> None:
        self.size, self._device, self._item = size, device, item

    def run(self, work: Callable[[slice], R], items: int, join: Callable[[list[R]], R]) -> R:
        """``work`` on consecutive rows, and ``join`` of its results if there are several."""
        results: list[R] = []
        start = 0
        while start < items:
            rows = slice(start, min(start + self.size, items))
            try:
                results.append(work(rows))
                start = rows.stop
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if rows.stop - start == 1:
                    raise InputError(
                        f"one {self._item} needs more memory than {self._device} has free"
                    ) from None
                self.size = (rows.stop - start) // 2
        return results[0] if len(results) == 1 else join(results)
