"""What changes in a model, and in its outputs, between an image and its copies."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bitexp.errors import InputError
from bitexp.models.layers import Site, Tap
from bitexp.models.readings import Reading
from bitexp.models.subject import Subject
from bitexp.stability.changes import COPIES, Copies, as_levels

# A form turns a gate's input into the state that is compared between an image and its copy.
Form = Callable[[Tensor], Tensor]

# Keeps a row near 32 kB, and a fit quick, however wide the model is.
MOST_CHANNELS = 8192
_SMALLEST_DISTANCE = 1e-5


def as_bits(values: Tensor) -> Tensor:
    """Whether each gate is open."""
    if values.is_cpu and values.dtype == torch.bfloat16:
        # A float is positive when it is as a signed integer, and numpy compares those far faster.
        return torch.from_numpy(values.detach().view(torch.int16).numpy() > 0)
    return values > 0


def as_floats(values: Tensor) -> Tensor:
    """The activations that the bits stand for."""
    return values.relu().float()


FORMS: dict[str, Form] = {"bits": as_bits, "floats": as_floats}


def read_stability(
    subject: Subject,
    images: Tensor,
    taps: Sequence[Tap],
    *,
    floats: bool = False,
    also: Sequence[Tap | Site] = (),
    copies: Copies = COPIES,
) -> tuple[dict[str, np.ndarray], Reading]:
    """A row of features for each 8-bit image, and the images' own logits and ``also``.

    ``prediction``, ``margin``, ``squeezing`` and ``logit_shifts`` come from the outputs. If there
    are taps, ``bits_flips`` is each layer's log share of bits that differ in a copy, and
    ``bits_drift`` is each channel's change of firing rate, over its layer's share of flips.
    ``floats`` adds the same from activations, as ``floats_flips`` and ``floats_drift``.
    """
    forms = FORMS if floats else {"bits": as_bits}
    features, reading = subject.batches.run(
        lambda rows: compare_with_copies(
            subject, as_levels(images[rows]), taps, forms, copies, also
        ),
        len(images),
        _concatenate,
    )
    return {name: values.cpu().numpy() for name, values in features.items()}, reading


def _concatenate(
    parts: list[tuple[dict[str, Tensor], Reading]],
) -> tuple[dict[str, Tensor], Reading]:
    features, readings = zip(*parts, strict=True)
    joined = {name: torch.cat([each[name] for each in features]) for name in features[0]}
    return joined, Reading.concatenate(readings)


def compare_with_copies(
    subject: Subject,
    levels: Tensor,
    taps: Sequence[Tap],
    forms: Mapping[str, Form],
    copies: Copies,
    also: Sequence[Tap | Site] = (),
) -> tuple[dict[str, Tensor], Reading]:
    """``read_stability`` for any forms, as tensors that have gradients if the levels do."""
    comparisons = {name: _Comparison(form, taps) for name, form in forms.items() if taps}

    def see(tap: Tap, values: Tensor) -> None:
        for comparison in comparisons.values():
            comparison.see(tap, values)

    with subject.in_use():
        reading = subject.watch(levels / 255, taps, see, also=also)
        others = [subject.watch(copy / 255, taps, see) for copy in copies.of(levels)]
    logits = torch.stack([each.logits for each in (reading, *others)], dim=1)  # type: ignore[misc]
    features = _output_features(logits.cpu().double())
    for name, comparison in comparisons.items():
        features[f"{name}_flips"], features[f"{name}_drift"] = comparison.finish()
    return features, reading


def _output_features(logits: Tensor) -> dict[str, Tensor]:
    """From ``[image, the image and then its copies, class]``."""
    own, of_copies = logits[:, :1], logits[:, 1:]
    # Half-precision logits tie, and a stable sort settles ties as argmax does.
    best_two = own.argsort(dim=2, descending=True, stable=True)[:, :, :2]
    first, second = own.gather(2, best_two)[:, 0].unbind(dim=1)
    distances = (of_copies.softmax(dim=2) - own.softmax(dim=2)).abs().sum(dim=2)
    shifts = of_copies - own
    shifts = shifts - shifts.mean(dim=2, keepdim=True)
    return {
        "prediction": best_two[:, 0, 0],
        "margin": first - second,
        "squeezing": distances.amax(dim=1),
        "logit_shifts": shifts.take_along_dim(best_two, dim=2).flatten(1),
    }


class _Comparison:
    """Keeps the first state that it sees at each tap, and compares the later ones with it."""

    def __init__(self, form: Form, taps: Sequence[Tap]) -> None:
        self._form, self._width = form, _channels_kept([tap.layout.channels for tap in taps])
        self._originals: dict[Tap, tuple[Tensor, Tensor]] = {}
        self._flips: list[Tensor] = []
        self._drift: list[Tensor] = []

    def see(self, tap: Tap, values: Tensor) -> None:
        if not tap.layout.channels_last:
            values = values.movedim(1, -1)
        states = self._form(values.reshape(len(values), -1, tap.layout.channels))
        rates = _mean_over_places(states[:, :, : self._width])
        if tap not in self._originals:
            self._originals[tap] = states, rates
            return
        original, original_rates = self._originals[tap]
        distance = _distance(states, original)[:, None] + _SMALLEST_DISTANCE
        self._flips.append(distance.log())
        # The division takes out how much the copy differs, and leaves in which way.
        self._drift.append((original_rates - rates) / distance)

    def finish(self) -> tuple[Tensor, Tensor]:
        flips, drift = torch.cat(self._flips, dim=1).cpu(), torch.cat(self._drift, dim=1).cpu()
        if not flips.isfinite().all():
            raise InputError("the model's activations hold NaN or infinity")
        return flips, drift if drift.requires_grad else drift.half()


def _channels_kept(widths: Sequence[int]) -> int:
    """The most channels that any one layer may give, so that all fit in ``MOST_CHANNELS``."""
    limits = np.arange(1, max(widths) + 1)
    totals = np.minimum.outer(limits, widths).sum(axis=1)
    return int(limits[totals <= MOST_CHANNELS].max(initial=1))


def _mean_over_places(states: Tensor) -> Tensor:
    """``[image, channel]`` from ``[image, place, channel]``."""
    places = states.shape[1]
    if states.dtype == torch.bool and states.is_cpu:
        # torch would first copy the booleans as 64-bit integers.
        counts = states.numpy().view(np.uint8).sum(axis=1, dtype=np.min_scalar_type(places))
        return torch.from_numpy(counts.astype(np.float32)) / places
    return states.mean(dim=1, dtype=torch.float32)


def _distance(states: Tensor, others: Tensor) -> Tensor:
    """Each image's mean absolute difference, which for bits is the share that differ."""
    differences = states ^ others if states.dtype == torch.bool else (states - others).abs()
    return _mean_over_places(differences).mean(dim=1)
