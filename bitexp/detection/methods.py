"""The features that attacks are detected from, and the baselines, each registered once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from bitexp.bits.detector import BitDetector, linear_svm
from bitexp.bits.packed import Bits
from bitexp.bits.selection import select_bits
from bitexp.detection.detector import Detector
from bitexp.detection.mahalanobis import Mahalanobis
from bitexp.detection.samples import Kind, Samples
from bitexp.stability.detector import CLEAN, HARMLESS_CHANGE, StabilityDetector

# Higher scores mean more adversarial.
Scorer = Callable[[Samples], np.ndarray]

_SMALLEST_MARGIN = 1e-3


@dataclass(frozen=True)
class Fitting:
    """What a method may learn from.

    ``labels`` are the classes of all source images. ``clean_latent`` holds the embeddings of those
    in ``clean_rows``, whether or not an attack on them succeeded.
    """

    samples: Samples
    labels: np.ndarray
    clean_rows: np.ndarray
    clean_latent: np.ndarray
    k: int = 0

    @property
    def class_weight(self) -> str | None:
        """Balanced, unless each clean image has exactly one attacked twin and nothing else."""
        return "balanced" if len(np.unique(self.samples["versions"])) > 2 else None


@dataclass(frozen=True)
class Method:
    """``needs`` is an array without which it cannot run.

    An SVM ``has_own_threshold`` at zero, which is the paper's. A method that ``learns_attacks`` is
    fitted again when one is left out. ``is_ablation`` marks a part of our own detector.
    """

    title: str
    needs: str
    fit: Callable[[Fitting], Scorer]
    has_own_threshold: bool = False
    learns_attacks: bool = True
    is_ablation: bool = False


def _selected_bits(fitting: Fitting) -> Detector:
    detector = BitDetector(fitting.k, class_weight=fitting.class_weight)
    return Detector(detector.fit(fitting.samples.bits, fitting.samples.truth))


class SeparateBits:
    """The paper's Algorithm 1, which reads clean and attacked images through different bits."""

    def __init__(self, fitting: Fitting) -> None:
        train = fitting.samples
        self.clean_columns, self.attacked_columns = (
            select_bits(train.bits[rows], fitting.labels[train["sources"][rows]], fitting.k)
            for rows in (train["kinds"] == Kind.CLEAN, train.truth)
        )
        self._detector = BitDetector(fitting.k, class_weight=fitting.class_weight)
        self._detector.fit(self.chosen(train), train.truth)

    def chosen(self, samples: Samples) -> Bits:
        """Each image's own bits. Choosing them needs the answer, which is the leak."""
        clean, attacked = map(samples.bits.take, (self.clean_columns, self.attacked_columns))
        is_clean = (samples["kinds"] == Kind.CLEAN)[:, None]
        return Bits(np.where(is_clean, clean.packed, attacked.packed), clean.size)

    def __call__(self, samples: Samples) -> np.ndarray:
        """A score for each image."""
        return self._detector.decision_function(self.chosen(samples))


def _stability(form: str, fitting: Fitting) -> Detector:
    train = fitting.samples
    benign = np.where(train["kinds"] == Kind.CLEAN, CLEAN, HARMLESS_CHANGE)
    attack_of = np.where(train.truth, train["versions"], benign)
    return Detector(StabilityDetector.fit(train.values, attack_of, train["sources"], form=form))


def _latent_svm(fitting: Fitting) -> Scorer:
    svm = linear_svm(class_weight=fitting.class_weight)
    svm.fit(fitting.samples["latent"], fitting.samples.truth)
    return lambda samples: svm.decision_function(samples["latent"])


def _margin(fitting: Fitting) -> Scorer:
    """Minimal attacks leave the margin small and strong ones large, so both tails may count."""

    def logarithm(samples: Samples) -> np.ndarray:
        return np.log(samples["margin"][:, None] + _SMALLEST_MARGIN)

    regression = LogisticRegression(class_weight="balanced")
    curve = make_pipeline(StandardScaler(), PolynomialFeatures(2), regression)
    curve.fit(logarithm(fitting.samples), fitting.samples.truth)
    return lambda samples: curve.decision_function(logarithm(samples))


def _mahalanobis(fitting: Fitting) -> Scorer:
    distance = Mahalanobis(fitting.clean_latent, fitting.labels[fitting.clean_rows])
    return lambda samples: distance(samples["latent"])


def _squeezing(fitting: Fitting) -> Scorer:
    return lambda samples: samples["squeezing"]


def _lack_of_confidence(fitting: Fitting) -> Scorer:
    return lambda samples: -samples["confidence"]


# The values of the setting ``features``. Whichever a trial has, its metrics start with ``OURS``.
FEATURES = {
    "selected": Method("selected bits", "bits", _selected_bits, has_own_threshold=True),
    "stability": Method("stability", "bits_drift", partial(_stability, "bits")),
}
LEAKING = Method("separately selected bits", "bits", SeparateBits, has_own_threshold=True)
OURS = "svm"
# By the start of their metrics' names.
BASELINES = {
    "latent": Method("latent", "latent", _latent_svm, has_own_threshold=True),
    "softmax": Method("max softmax", "confidence", _lack_of_confidence, learns_attacks=False),
    "mahalanobis": Method("Mahalanobis", "latent", _mahalanobis, learns_attacks=False),
    "squeezing": Method("feature squeezing", "squeezing", _squeezing, learns_attacks=False),
    "margin": Method("logit margin", "margin", _margin),
    "outputs": Method(
        "outputs alone", "squeezing", partial(_stability, "outputs"), is_ablation=True
    ),
    "floats": Method(
        "float activations", "floats_drift", partial(_stability, "floats"), is_ablation=True
    ),
}
