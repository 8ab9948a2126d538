"""Thresholds for a false-positive rate, from clean images that a detector was not fitted on."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from bitexp.errors import NotApplicableError
from bitexp.records import NOT_ENOUGH_DATA

_HELD_SHARE = 0.25


def fewest_images(rate: float) -> int:
    """A new clean image tops n others with probability 1 / (n + 1), so no lower rate can be set."""
    return math.ceil(1 / rate - 1e-9) - 1


def require_images(count: int, rate: float) -> None:
    """Refuses a rate that so few images cannot support."""
    if count < fewest_images(rate):
        raise NotApplicableError(
            f"{NOT_ENOUGH_DATA}: a false-positive rate of {rate:g} needs {fewest_images(rate)} "
            f"clean images that the detector is not fitted on, and there are {count}; give more, "
            "or raise false_positive_rate"
        )


def threshold_for(clean_scores: np.ndarray, rate: float) -> float:
    """The score that a new clean image exceeds with a probability of at most ``rate``.

    This is the conformal quantile, which holds for any number of images that supports the rate.
    """
    require_images(len(clean_scores), rate)
    rank = math.ceil((len(clean_scores) + 1) * (1 - rate) - 1e-9)
    return float(np.sort(clean_scores)[rank - 1])


def held_for_calibration(
    digests: Sequence[str], candidates: np.ndarray, rate: float, seed: int, *, keep: int
) -> np.ndarray:
    """A quarter of the candidates, or as many as the rate needs. At least ``keep`` are left.

    Copies of an image go together. The draw is by position, since a file and an array of the same
    image have different digests.
    """
    distinct = list(dict.fromkeys(compress(digests, candidates)))
    count = min(max(round(_HELD_SHARE * len(distinct)), fewest_images(rate)), len(distinct) - keep)
    require_images(max(count, 0), rate)
    held = {
        distinct[place] for place in np.random.default_rng(seed).permutation(len(distinct))[:count]
    }
    return candidates & np.array([each in held for each in digests])
