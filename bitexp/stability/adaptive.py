"""An attack that knows the detector, after Orthogonal PGD (Bryniarski et al. 2022).

Every candidate is an 8-bit image and is judged by the real detector. Only the gradients come from
smooth stand-ins for the bits and for JPEG (Athalye et al. 2018).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bitexp.attacks.base import grey_levels, log_odds_against, uniform_noise
from bitexp.bits.detector import BitDetector
from bitexp.errors import InputError
from bitexp.models.layers import Tap
from bitexp.models.subject import Subject
from bitexp.stability.changes import as_levels
from bitexp.stability.detector import StabilityDetector
from bitexp.stability.flips import FORMS, compare_with_copies
from bitexp.threads import spans

# The width of a soft bit's ramp, as a share of the layer's mean absolute value.
_SOFTNESS = 0.05
# Steps shrink from the first share of the budget to the last.
_FIRST_STEP, _LAST_STEP = 0.25, 0.03
_MOMENTUM = 0.5


def attack_detector(
    subject: Subject,
    detector: StabilityDetector | BitDetector,
    threshold: float,
    taps: Sequence[Tap],
    images: Tensor,
    seeds: Sequence[int],
    *,
    epsilon: float,
    steps: int = 12,
) -> Tensor:
    """8-bit images within ``epsilon`` that aim to fool the model and score below ``threshold``.

    Each is the lowest-scoring candidate that changed the prediction, or the clean image if none
    did. An image is attacked no further once it has won. ``taps`` are the detector's own.
    """
    if steps < 1:
        raise InputError(f"an attack needs at least one step, got {steps}")
    levels = images.float() if isinstance(detector, BitDetector) else as_levels(images)
    levels, budget = levels.cpu(), grey_levels(epsilon)
    with subject.in_use(), torch.inference_mode(False), torch.enable_grad():
        attacked, target = torch.empty_like(images), _target(subject, detector, taps)
        subject.require_gradients()
        for span in spans(len(images), subject.batch_size):
            attacked[span] = _search(target, threshold, levels[span], seeds[span], budget, steps)
    return attacked


def _target(
    subject: Subject, detector: StabilityDetector | BitDetector, taps: Sequence[Tap]
) -> "_Target":
    if isinstance(detector, BitDetector):
        return _SelectedTarget(subject, detector, taps[0])
    return _StabilityTarget(subject, detector, taps)


class _SelectedTarget:
    """The model and an SVM on one layer's selected bits."""

    def __init__(self, subject: Subject, detector: BitDetector, tap: Tap) -> None:
        self.subject, self._detector, self._tap = subject, detector, tap

    def judge(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The exact logits and scores, with smooth gradients."""
        detector, chosen = self._detector, []

        def see(_: Tap, values: Tensor) -> None:
            chosen.append(values.flatten(1)[:, None, detector.columns_].cpu().double())

        logits: Any = self.subject.watch(levels / 255, [self._tap], see).logits
        smooth = _soft_bits(chosen[0])
        bits = ((chosen[0] > 0) + (smooth - smooth.detach()))[:, 0]
        return logits.cpu().float(), bits @ torch.tensor(detector.coef_[0]) + detector.intercept_[0]


class _StabilityTarget:
    """The model and a stability detector."""

    def __init__(self, subject: Subject, detector: StabilityDetector, taps: Sequence[Tap]) -> None:
        self.subject, self._detector = subject, detector
        self._taps = () if detector.form == "outputs" else taps

    def judge(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The exact logits and scores, with smooth gradients."""
        form = self._detector.form
        forms = {"exact": FORMS[form], "smooth": _SMOOTH_FORMS[form]} if self._taps else {}
        features, reading = compare_with_copies(
            self.subject, levels, self._taps, forms, self._detector.copies
        )
        for part in ("flips", "drift") if self._taps else ():
            exact, smooth = features[f"exact_{part}"], features[f"smooth_{part}"]
            features[f"{form}_{part}"] = exact + (smooth - smooth.detach())
        logits: Tensor = reading.logits  # type: ignore[assignment]
        return logits.cpu().float(), self._detector.score_tensors(features)


_Target = _SelectedTarget | _StabilityTarget


def _soft_bits(values: Tensor) -> Tensor:
    size = values.detach().abs().mean(dim=(1, 2), keepdim=True)
    return torch.sigmoid(values / (_SOFTNESS * size + 1e-4))


_SMOOTH_FORMS = {"bits": _soft_bits, "floats": FORMS["floats"]}


def _search(
    target: _Target, threshold: float, clean: Tensor, seeds: Sequence[int], budget: int, steps: int
) -> Tensor:
    labels = target.subject.logits(clean / 255).argmax(dim=1).cpu()
    lowest, highest = (clean - budget).clamp(min=0), (clean + budget).clamp(max=255)
    best, best_scores = clean.clone(), torch.full((len(clean),), torch.inf, dtype=torch.float64)
    # A start of under a grey level spreads the steps at which pixels round to a new level.
    moved = (clean + uniform_noise(clean, seeds) / 2).clamp(lowest, highest)
    velocity, rows = torch.zeros_like(clean), torch.arange(len(clean))
    for step in range(steps + 1):
        candidates = moved[rows].round().requires_grad_()
        logits, scores = target.judge(candidates)
        is_fooled = logits.argmax(dim=1) != labels[rows]
        is_better = is_fooled & (scores < best_scores[rows])
        best[rows[is_better]] = candidates.detach()[is_better]
        best_scores[rows[is_better]] = scores.detach()[is_better]
        goes_on = best_scores[rows] >= threshold
        if step == steps or not goes_on.any():
            break
        loss = log_odds_against(logits, labels[rows]).sum()
        (to_fool,) = torch.autograd.grad(loss, candidates, retain_graph=True)
        (to_hide,) = torch.autograd.grad(-scores.sum(), candidates)
        velocity[rows] = _MOMENTUM * velocity[rows] + _direction(to_fool, to_hide, is_fooled)
        moved = (moved + budget * _step_share(step / steps) * velocity.sign()).clamp(
            lowest, highest
        )
        rows = rows[goes_on]
    return best


def _step_share(progress: float) -> float:
    return _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * (1 + math.cos(math.pi * progress)) / 2


def _direction(to_fool: Tensor, to_hide: Tensor, is_fooled: Tensor) -> Tensor:
    """Hides the attack without undoing it, and strengthens it until the model is fooled."""
    shape = to_fool.shape
    to_fool, to_hide = _unit_rows(to_fool), _unit_rows(to_hide)
    conflict = (to_fool * to_hide).sum(dim=1, keepdim=True).clamp(max=0)
    to_hide = _unit_rows(to_hide - conflict * to_fool)
    return _unit_rows(to_hide + to_fool * ~is_fooled[:, None]).view(shape)


def _unit_rows(gradients: Tensor) -> Tensor:
    return torch.nn.functional.normalize(gradients.flatten(1), dim=1, eps=1e-30)
