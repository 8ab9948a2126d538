"""A fitted detector of either kind, with its threshold."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bitexp.bits.detector import BitDetector
from bitexp.detection.samples import Samples
from bitexp.stability.detector import StabilityDetector


@dataclass(frozen=True)
class Detector:
    """Its scores are measured from the threshold, so above zero is flagged."""

    classifier: BitDetector | StabilityDetector
    threshold: float = 0.0

    def __call__(self, samples: Samples) -> np.ndarray:
        """A score for each image."""
        if isinstance(self.classifier, BitDetector):
            return self.classifier.decision_function(samples.bits)
        return self.classifier.scores(samples.values) - self.threshold

    def raised(self, by: float) -> "Detector":
        """The same detector with a higher threshold. A ``BitDetector`` holds its own."""
        if not isinstance(self.classifier, BitDetector):
            return replace(self, threshold=self.threshold + by)
        moved = copy.copy(self.classifier)
        moved.intercept_ = self.classifier.intercept_ - by
        return Detector(moved)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Its whole state, which needs no pickle to be saved."""
        arrays = self.classifier.to_arrays()
        if isinstance(self.classifier, BitDetector):
            return arrays
        return arrays | {"threshold": np.array([self.threshold])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Detector":
        """The inverse of ``to_arrays``."""
        if "columns" in arrays:
            return cls(BitDetector.from_arrays(dict(arrays)))
        return cls(StabilityDetector.from_arrays(arrays), float(arrays["threshold"][0]))
