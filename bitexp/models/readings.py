"""Taking bits and units from a forward pass as it runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitexp.bits.packed import Bits
from bitexp.errors import InputError
from bitexp.models.calls import Address, StopForward, Watch
from bitexp.models.layers import Site, Tap


@dataclass
class Reading:
    """What one pass gave for each image. ``logits`` is there only if it was asked for."""

    bits: dict[Tap, Bits] = field(default_factory=dict)
    units: dict[Site, np.ndarray] = field(default_factory=dict)
    logits: Tensor | None = None

    @classmethod
    def concatenate(cls, parts: Sequence["Reading"]) -> "Reading":
        """The images of all the parts, in order."""
        first, logits = parts[0], [part.logits for part in parts if part.logits is not None]
        return cls(
            {tap: Bits.concatenate([part.bits[tap] for part in parts]) for tap in first.bits},
            {site: np.concatenate([part.units[site] for part in parts]) for site in first.units},
            torch.cat(logits) if logits else None,
        )


class Reader(Watch):
    """Fills ``reading`` from the first ``images`` of a batch of ``batch_size``.

    With ``stop``, it ends the pass once it has everything. The gate inputs of the taps in
    ``shown`` go to their callbacks, and are not kept.
    """

    def __init__(
        self,
        wanted: Sequence[Tap | Site],
        images: int,
        batch_size: int,
        *,
        stop: bool,
        shown: Mapping[Tap, Callable[[Tap, Tensor], None]],
    ) -> None:
        super().__init__()
        self.reading = Reading()
        self._images, self._batch_size, self._stop = images, batch_size, stop
        self._waiting: dict[Address, list[Tap | Site]] = defaultdict(list)
        self._kept, self._shown = set(wanted), shown
        for each in dict.fromkeys([*wanted, *shown]):
            self._waiting[each.address].append(each)

    def call(self, address: Address, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Inputs are read before the call, which may overwrite them."""
        if address not in self._waiting:
            return function(*args, **kwargs)
        wanted = self._waiting.pop(address)
        outputs = [each for each in wanted if isinstance(each, Site) and not each.is_input]
        for each in wanted:
            if isinstance(each, Tap):
                self._take_gate(each, _gate_input(address, args, kwargs))
            elif each.is_input:
                self._take_units(each, args[0])
        is_done = self._stop and not self._waiting
        if is_done and not outputs:
            raise StopForward
        result = function(*args, **kwargs)
        for site in outputs:
            self._take_units(site, result)
        if is_done:
            raise StopForward
        return result

    def finish(self) -> Reading:
        """The reading, which must be whole."""
        for wanted in self._waiting.values():
            raise InputError(f"for some images, the model does not compute {wanted[0].name}")
        return self.reading

    def _rows(self, wanted: Tap | Site, values: Tensor) -> Tensor:
        return wanted.batch_axis.images_first(values, self._batch_size)[: self._images]

    def _take_gate(self, tap: Tap, values: Tensor) -> None:
        rows = self._rows(tap, values)
        if rows.numel() != self._images * tap.size:
            raise InputError(f"the layer {tap.name} did not fire with {tap.size} values an image")
        # NaN spreads forwards, so the last layer that is read shows it for all.
        if not self._waiting and rows.amax().isnan():
            raise InputError(f"the model's values at {tap.name} hold NaN")
        if tap in self._shown:
            self._shown[tap](tap, rows.reshape(self._images, *tap.layout.shape))
        if tap in self._kept:
            self.reading.bits[tap] = replace(Bits.from_activations(rows), layout=tap.layout)

    def _take_units(self, site: Site, values: Tensor) -> None:
        rows = self._rows(site, values).detach()
        if rows.ndim > 2:
            places = range(1, rows.ndim - 1) if site.channels_last else range(2, rows.ndim)
            rows = rows.mean(dim=tuple(places))
        dtype = torch.promote_types(rows.dtype, torch.float32)
        units = rows.reshape(self._images, -1).to("cpu", dtype, copy=True)
        if not units.sum().isfinite():
            raise InputError(f"the model's values at {site.name} hold NaN or infinity")
        self.reading.units[site] = units.numpy()


def _gate_input(address: Address, args: tuple, kwargs: dict) -> Tensor:
    if address[0] != "glu":
        return args[0]
    # A gated linear unit's second half is the gate.
    return args[0].chunk(2, args[1] if len(args) > 1 else kwargs.get("dim", -1))[1]
