"""One detector for every attack, from the features that ``read_stability`` gives."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from bitexp.errors import InputError, unknown
from bitexp.stability.changes import COPIES, Copies
from bitexp.stability.discriminant import fit_discriminants
from bitexp.threads import spans

CLEAN, HARMLESS_CHANGE = -1, -2

# Stored detectors name a form by its place here.
_FORMS = ("bits", "floats", "outputs")
# Must rise whenever a feature or a copy comes to be computed differently.
_FORMAT = 1
_ARRAYS = ("directions", "offsets", "weights", "biases")
_FOLDS = 5
_INVERSE_PENALTY = 0.1
_CHUNK_ROWS = 256


@dataclass(frozen=True, eq=False)
class StabilityDetector:
    """Scores images in two stages.

    First each attack's linear discriminant turns the channels' drift into one number. Then each
    attack's logistic regression weighs those numbers, the layers' flips and the model's outputs.
    The score is the log of the summed odds, so any one attack's evidence is enough.
    """

    form: str
    copies: Copies
    directions: Tensor
    offsets: Tensor
    weights: Tensor
    biases: Tensor

    @classmethod
    def fit(
        cls,
        features: Mapping[str, np.ndarray],
        attack_of: np.ndarray,
        sources: np.ndarray,
        *,
        form: str = "bits",
        copies: Copies = COPIES,
    ) -> "StabilityDetector":
        """``attack_of`` is -1 for a clean row, -2 for a harmless one, and else numbers its attack.

        ``sources`` says which rows come from the same image. ``form`` is ``bits``, ``floats``, or
        ``outputs`` for no activations at all. ``copies`` are those that gave the features.
        """
        _check_form(form, features)
        classes, folds = _classes_and_folds(attack_of, sources, len(features["margin"]))
        if form == "outputs":
            directions, offsets = torch.zeros(0, 0), torch.zeros(0)
            projections = torch.zeros(len(classes), 0)
        else:
            drift = features[f"{form}_drift"]
            directions, offsets, projections = fit_discriminants(drift, classes, folds)
        summary = _summary(_tensors(features, form, slice(None), drift=False), form, projections)
        weights, biases = _fit_regressions(summary.numpy(), classes.numpy())
        return cls(form, copies, directions.double(), offsets.double(), weights, biases)

    def scores(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """A number for each row, higher where the image is more likely to be adversarial."""
        _check_form(self.form, features)
        scores = np.empty(len(features["margin"]))
        for span in spans(len(scores), _CHUNK_ROWS):
            scores[span] = self.score_tensors(_tensors(features, self.form, span)).numpy()
        return scores

    def score_tensors(self, features: Mapping[str, Tensor]) -> Tensor:
        """``scores`` for tensors, with their gradients."""
        if self.form == "outputs":
            drift = torch.zeros(len(features["margin"]), 0)
        else:
            drift = features[f"{self.form}_drift"]
        if drift.shape[1] != len(self.directions):
            raise InputError("the detector was fitted on other layers than these features are from")
        projections = drift.double() @ self.directions - self.offsets
        log_odds = _summary(features, self.form, projections) @ self.weights + self.biases
        return log_odds.logsumexp(dim=1)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain numeric arrays, which include the settings of the copies."""
        settings = {f"copies_{name}": value for name, value in asdict(self.copies).items()}
        numbers = {"format": _FORMAT, "form": _FORMS.index(self.form), **settings}
        arrays = {name: getattr(self, name).contiguous().numpy() for name in _ARRAYS}
        return arrays | {name: np.array(value) for name, value in numbers.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "StabilityDetector":
        """The inverse of ``to_arrays``. Read features for it with its own ``copies``."""
        if "format" not in arrays or arrays["format"].item() != _FORMAT:
            raise InputError("this release of bitexp cannot read the stability detector's format")
        settings = {each.name: arrays[f"copies_{each.name}"].item() for each in fields(Copies)}
        tensors = (torch.tensor(arrays[name], dtype=torch.float64) for name in _ARRAYS)
        return cls(_FORMS[arrays["form"].item()], Copies(**settings), *tensors)


def _check_form(form: str, features: Mapping[str, np.ndarray]) -> None:
    if form not in _FORMS:
        raise unknown("form", form, _FORMS)
    if form != "outputs" and f"{form}_drift" not in features:
        raise InputError(f"the features hold no {form}: no layers were read in that form")


def _classes_and_folds(
    attack_of: np.ndarray, sources: np.ndarray, rows: int
) -> tuple[Tensor, Tensor]:
    """Class 0 for the benign rows and one for each attack, and folds that split no source."""
    if not len(attack_of) == len(sources) == rows:
        raise InputError(f"{rows} rows of features need as many attack numbers and sources")
    kinds, classes = np.unique(np.maximum(attack_of, CLEAN), return_inverse=True)
    if len(kinds) < 2 or kinds[0] != CLEAN:
        raise InputError("a detector needs both clean and attacked images to learn from")
    distinct, source_numbers = np.unique(sources, return_inverse=True)
    if len(distinct) < 2:
        raise InputError("a detector needs at least two source images to learn from")
    return torch.from_numpy(classes), torch.from_numpy(source_numbers % _FOLDS)


def _tensors(
    features: Mapping[str, np.ndarray], form: str, span: slice, *, drift: bool = True
) -> dict[str, Tensor]:
    names = ["margin", "squeezing", "logit_shifts"]
    if form != "outputs":
        names += [f"{form}_flips", f"{form}_drift"] if drift else [f"{form}_flips"]
    return {name: torch.tensor(features[name][span]) for name in names}


def _summary(features: Mapping[str, Tensor], form: str, projections: Tensor) -> Tensor:
    """What the regressions weigh, on scales where differences matter about equally."""
    columns = [
        (features["margin"][:, None] + 0.05).log(),
        features["squeezing"][:, None],
        (features["squeezing"][:, None] + 1e-9).log(),
        (2 * features["logit_shifts"]).asinh(),
        projections,
    ]
    if form != "outputs":
        columns.append(features[f"{form}_flips"])
    return torch.cat([column.double() for column in columns], dim=1)


def _fit_regressions(summary: np.ndarray, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Weights ``[column, attack]`` and biases for each attack's log odds against the benign."""
    scaler = StandardScaler().fit(summary)
    standard = scaler.transform(summary)
    weights, biases = [], []
    for attack in range(1, classes.max() + 1):
        rows = np.isin(classes, (0, attack))
        regression = LogisticRegression(
            C=_INVERSE_PENALTY, class_weight="balanced", solver="newton-cholesky"
        ).fit(standard[rows], classes[rows] == attack)
        weights.append(regression.coef_[0] / scaler.scale_)
        biases.append(regression.intercept_[0] - weights[-1] @ scaler.mean_)
    return torch.tensor(np.stack(weights, axis=1)), torch.tensor(biases)
