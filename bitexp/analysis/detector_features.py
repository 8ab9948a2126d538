"""The features that attacks are detected from, each registered once with its metrics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitexp.analysis.baselines import Mahalanobis
from bitexp.analysis.ranking import MEASURES
from bitexp.analysis.views import Samples
from bitexp.bits.detector import linear_svm


@dataclass(frozen=True)
class Fitting:
    """What a scorer may learn from: the training pairs, and every clean training image."""

    pairs: Samples
    class_weight: str | None
    clean_latent: np.ndarray
    clean_labels: np.ndarray


@dataclass(frozen=True)
class Features:
    """``score`` fits on the training side and scores some samples; higher is more adversarial.

    It is ``None`` for the selected bits, which are fitted anew for each k. Only scores that
    ``have_a_threshold``, at zero, have an accuracy.
    """

    title: str
    have_a_threshold: bool
    score: Callable[[Fitting, Samples], np.ndarray] | None = None

    @property
    def measures(self) -> tuple[str, ...]:
        """The ends of its metrics' names."""
        return MEASURES if self.have_a_threshold else MEASURES[2:]


def _latent_svm(fitting: Fitting, test: Samples) -> np.ndarray:
    svm = linear_svm(class_weight=fitting.class_weight)
    return svm.fit(fitting.pairs.latent, fitting.pairs.truth).decision_function(test.latent)


def _lack_of_confidence(fitting: Fitting, test: Samples) -> np.ndarray:
    return -test.confidence


def _mahalanobis(fitting: Fitting, test: Samples) -> np.ndarray:
    return Mahalanobis(fitting.clean_latent, fitting.clean_labels)(test.latent)


# By the start of their metrics' names.
FEATURES = {
    "svm": Features("bits", True),
    "latent": Features("latent", True, _latent_svm),
    "softmax": Features("max softmax", False, _lack_of_confidence),
    "mahalanobis": Features("Mahalanobis", False, _mahalanobis),
}
