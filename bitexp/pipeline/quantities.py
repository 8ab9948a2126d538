"""What can be read of an image besides a layer's bits and a site's units, and the one reading."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from bitexp.data.scaling import unit_range
from bitexp.models.layers import Site, Tap
from bitexp.models.subject import Subject
from bitexp.stability.changes import COPIES, Copies
from bitexp.stability.flips import read_stability


@dataclass(frozen=True)
class Verdict:
    """The prediction with its confidence and margin, and the distance from the clean image."""

    def parts(self) -> dict[str, Any]:
        """What tells it from other quantities, for a key."""
        return {"verdict": True}


@dataclass(frozen=True)
class Stability:
    """How the gates change between an image and its copies or, without ``taps``, the outputs do.

    With ``floats``, the same from activations too.
    """

    taps: tuple[Tap, ...] = ()
    floats: bool = False
    copies: Copies = COPIES

    def parts(self) -> dict[str, Any]:
        """What decides it, for a key."""
        gates = [tap.address for tap in self.taps]
        return {"stability": gates, "floats": self.floats, "copies": asdict(self.copies)}


VERDICT = Verdict()
Quantity = Tap | Site | Verdict | Stability
_OF_THE_OUTPUTS = ("squeezing", "logit_shifts")


def read_quantities(
    subject: Subject, images: Tensor, clean: Tensor, wanted: Sequence[Quantity]
) -> dict[Quantity, dict[str, np.ndarray]]:
    """Each quantity's arrays, from one pass over the images and one over each of their copies."""
    places = [each for each in dict.fromkeys(wanted) if isinstance(each, Tap | Site)]
    stabilities = [each for each in wanted if isinstance(each, Stability)]
    found: dict[Quantity, dict[str, np.ndarray]] = {}
    if stabilities:
        most = max(stabilities, key=lambda each: len(each.taps))
        features, reading = read_stability(
            subject, images, most.taps, floats=most.floats, also=places, copies=most.copies
        )
        of_gates = [name for name in features if name.endswith(("_flips", "_drift"))]
        for each in stabilities:
            found[each] = {n: features[n] for n in (of_gates if each.taps else _OF_THE_OUTPUTS)}
    else:
        reading = subject.read(images, places, logits=VERDICT in wanted)
    found |= {tap: {"bits": bits.packed} for tap, bits in reading.bits.items()}
    found |= {site: {"units": units} for site, units in reading.units.items()}
    if VERDICT in wanted and reading.logits is not None:
        logits = reading.logits.cpu().double()
        first, second = logits.topk(2).values.unbind(dim=1)
        verdict = {
            "prediction": logits.argmax(dim=1),
            "confidence": logits.softmax(dim=1).amax(dim=1),
            "margin": first - second,
            "distance": (unit_range(images) - unit_range(clean)).flatten(1).norm(dim=1),
        }
        found[VERDICT] = {name: values.numpy() for name, values in verdict.items()}
    return found
