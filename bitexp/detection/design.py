"""Which version of which image a detection fits on, calibrates on and tests on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from bitexp.detection.calibration import held_for_calibration, require_images
from bitexp.detection.samples import CLEAN, Kind, Version

FEWEST_PAIRS = 10


@dataclass(frozen=True)
class DetectionOptions:
    """The settings of ``bitexp detect`` that decide how a detector is fitted.

    Without a ``false_positive_rate``, the SVMs keep their own thresholds, as in the paper. With
    ``leaves_out``, it is also fitted without each attack in turn.
    """

    features: str = "selected"
    pairs: str = "fooled"
    negatives: str = "clean"
    selection: str = "shared"
    false_positive_rate: float | None = None
    leaves_out: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Design:
    """The arrays have a row for each source image.

    ``attacks`` gives the rows that have a twin under each, and ``harmless`` names the changes that
    can be made. Rows ``for_calibration`` came from the user, and serve for nothing else.
    """

    labels: np.ndarray
    digests: Sequence[str]
    is_test: np.ndarray
    for_calibration: np.ndarray
    attacks: Mapping[str, np.ndarray]
    trained_on: Mapping[str, np.ndarray]
    harmless: Sequence[str]
    options: DetectionOptions

    @cached_property
    def calibrating(self) -> np.ndarray:
        """The clean images that set the thresholds. Too few for the rate are refused."""
        return self.calibrating_among(np.ones_like(self.is_test))

    def calibrating_among(self, allowed: np.ndarray) -> np.ndarray:
        """The calibration images if only the ``allowed`` training images could be used."""
        rate, seed = self.options.false_positive_rate, self.options.seed
        if rate is None:
            return np.zeros_like(self.is_test)
        if self.for_calibration.any():
            require_images(len(set(compress(self.digests, self.for_calibration))), rate)
            return self.for_calibration
        candidates = allowed & ~self.is_test
        return held_for_calibration(self.digests, candidates, rate, seed, keep=FEWEST_PAIRS)

    @property
    def fitted(self) -> np.ndarray:
        """The images that detectors learn from."""
        return ~(self.is_test | self.calibrating | self.for_calibration)

    def training(self) -> dict[Version, np.ndarray]:
        """The rows of each version that are learnt from."""
        negatives, fitted = self.options.negatives, self.fitted
        rows = {CLEAN: fitted}
        for kind in (Kind.ATTACKED, *[Kind.NOISE] * (negatives == "clean+noise")):
            rows |= {Version(kind, name): fitted & has for name, has in self.trained_on.items()}
        if negatives == "clean+harmless":
            rows |= {Version(Kind.HARMLESS, name): fitted for name in self.harmless}
        return rows

    def testing(self) -> dict[Version, np.ndarray]:
        """The rows of each version that are scored."""
        rows = {CLEAN: self.is_test}
        for kind in (Kind.ATTACKED, Kind.NOISE):
            rows |= {Version(kind, name): self.is_test & has for name, has in self.attacks.items()}
        return rows | {Version(Kind.HARMLESS, name): self.is_test for name in self.harmless}

    def needs(self) -> dict[Version, np.ndarray]:
        """Every row of every version that has to be read."""
        training, testing, none = self.training(), self.testing(), np.zeros_like(self.is_test)
        rows = {v: training.get(v, none) | testing.get(v, none) for v in training | testing}
        return rows | {CLEAN: rows[CLEAN] | self.calibrating}
