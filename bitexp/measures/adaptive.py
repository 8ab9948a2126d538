"""How a fitted detector fares against an attack that knows it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from bitexp.attacks.base import BudgetedAttack
from bitexp.data.scaling import to_levels
from bitexp.detection.detector import Detector
from bitexp.detection.results import share_with_interval
from bitexp.measures.detection import DetectionTask
from bitexp.models.layers import Tap
from bitexp.pipeline.variants import CLEAN, Variant
from bitexp.records import Record
from bitexp.stability.adaptive import attack_detector
from bitexp.store import digest_bytes, serialise

ADAPTIVE_METRICS = tuple(
    f"adaptive_{name}{end}"
    for name in ("evasion_rate", "attack_success", "caught")
    for end in ("", "_low", "_high")
)


@dataclass(frozen=True)
class Adaptive(BudgetedAttack):
    """The attack on one detector, whose arrays have the digest ``target``."""

    steps: int
    target: str
    detector: Detector = field(compare=False)
    taps: tuple[Tap, ...]

    def parts(self) -> dict[str, Any]:
        """What decides its images, for a key."""
        gates = [tap.address for tap in self.taps]
        settings = {"epsilon": self.epsilon, "steps": self.steps}
        return {"attack": "adaptive", "detector": self.target, "gates": gates, **settings}

    def _perturb(
        self, model: Any, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """Images that aim to fool the model and to pass the detector."""
        classifier, threshold = self.detector.classifier, self.detector.threshold
        budget: Any = {"epsilon": self.epsilon, "steps": self.steps}
        levels = to_levels(images).cpu()
        return (
            attack_detector(model, classifier, threshold, self.taps, levels, seeds, **budget) / 255
        )


def attack_adaptively(
    task: DetectionTask, fitted: Record, *, epsilon: float, steps: int, images: int
) -> Record:
    """The shares of some evenly spaced test images that fool the model, and that also pass."""
    arrays = fitted.group("detector")
    if not arrays:
        return Record()
    detector, taps = Detector.from_arrays(arrays), (task.tap,) if task.tap else task.readable.gates
    variant = Variant(Adaptive(epsilon, steps, digest_bytes(serialise(arrays)), detector, taps))
    tested = np.flatnonzero(task.design.is_test)
    pictures = [task.pictures[row] for row in tested[:: math.ceil(len(tested) / images)]]
    task.pipeline.fill(pictures, variants=[variant], wanted=task.quantities)
    clean, attacked = (task.samples(each, pictures) for each in (CLEAN, variant))
    fooled, flagged = attacked["prediction"] != clean["prediction"], detector(attacked) > 0
    metrics = {"adaptive_images": float(len(pictures)), "adaptive_epsilon": epsilon}
    metrics |= share_with_interval("adaptive_evasion_rate", fooled & ~flagged)
    metrics |= share_with_interval("adaptive_attack_success", fooled)
    return Record(metrics=metrics | share_with_interval("adaptive_caught", flagged[fooled]))
