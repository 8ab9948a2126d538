"""The detector of adversarial images: selected bits and a linear SVM."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.svm import LinearSVC
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bitexp.autologging import NO_AUTOLOGGING
from bitexp.bits.packed import Bits
from bitexp.bits.selection import select_bits
from bitexp.errors import InputError


def linear_svm(C: float = 1.0, class_weight: Any = None) -> LinearSVC:
    """The SVM of the detector, and of the latent baseline that it is compared with."""
    return LinearSVC(C=C, class_weight=class_weight, max_iter=100_000, random_state=0)


class BitDetector(ClassifierMixin, BaseEstimator):
    """Selects k bits by chi-square and fits a linear SVM on them.

    ``X`` is ``Bits`` or a matrix of activations, whose bits are ``X > 0``. With fewer than k
    columns, all are used.

    >>> detector = BitDetector(k=1).fit([[0, 1], [0, 1], [1, 1], [1, 1]], [0, 0, 1, 1])
    >>> detector.columns_.tolist(), detector.predict([[1, 0]]).tolist()
    ([0], [1])
    """

    def __init__(self, k: int = 1000, *, C: float = 1.0, class_weight: Any = None) -> None:
        self.k, self.C, self.class_weight = k, C, class_weight

    def fit(self, X: Any, y: Any) -> Self:
        """Selects the bits and fits the SVM on them."""
        if isinstance(X, Bits):
            bits, self.n_features_in_ = X, X.size
        else:
            X, y = validate_data(self, X, y)
            bits = Bits.from_array(X > 0)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.columns_ = select_bits(bits, y, min(self.k, bits.size))
        with NO_AUTOLOGGING:
            svm = linear_svm(self.C, self.class_weight).fit(bits.take(self.columns_).to_array(), y)
        self.classes_, self.coef_, self.intercept_ = svm.classes_, svm.coef_, svm.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """With two classes, one score an image; above zero means the second (adversarial)."""
        check_is_fitted(self)
        bits = (
            X if isinstance(X, Bits) else Bits.from_array(validate_data(self, X, reset=False) > 0)
        )
        if bits.size != self.n_features_in_:
            raise InputError(f"fitted on {self.n_features_in_} bits an image, got {bits.size}")
        scores = bits.take(self.columns_).to_array() @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class of each image."""
        scores = self.decision_function(X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The fitted state, which needs no pickle to be saved."""
        state = {name: getattr(self, f"{name}_") for name in _FITTED}
        return state | {"size": np.array([self.n_features_in_])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """The inverse of ``to_arrays``."""
        detector = cls(k=len(arrays["columns"]))
        for name in _FITTED:
            setattr(detector, f"{name}_", arrays[name])
        detector.n_features_in_ = int(arrays["size"][0])
        return detector

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # Signs alone cannot separate the Gaussian blobs on which scikit-learn checks accuracy.
        tags.classifier_tags.poor_score = True
        return tags


_FITTED = ("columns", "classes", "coef", "intercept")
