"""Robustness under the strong attack: for each image, the worse of FGSM and APGD."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bitexp.attacks.apgd import APGD
from bitexp.attacks.robustness import Outcomes, attack_outcomes
from bitexp.measures.robustness import epsilon_metric
from bitexp.models.subject import Subject
from bitexp.records import Record, finite
from bitexp.threads import spans


def strong_metrics(epsilons: tuple[float, ...]) -> list[str]:
    """The names that the strong attack logs: the mean, and then the curve."""
    return ["strong_robustness", *(epsilon_metric(epsilon, "strong") for epsilon in epsilons)]


@dataclass(frozen=True)
class StrongAttack:
    """``steps`` of APGD on at most so many ``images``, which are the same for every network."""

    steps: int
    images: int

    def record(
        self,
        subject: Subject,
        pixels_of: Callable[[np.ndarray], Tensor],
        labels: np.ndarray,
        epsilons: tuple[float, ...],
        fgsm: Outcomes,
    ) -> Record:
        """The curve and its mean, given FGSM's outcomes on all images and a way to load any.

        The accuracy is FGSM's, times the share of its survivors in the sample that withstand APGD.
        So it is never above FGSM's, and it is exact if the sample is all the images.
        """
        sample = np.sort(np.random.default_rng(0).permutation(len(labels))[: self.images])
        sample = sample[fgsm.survived[sample].any(axis=1)]
        withstood = np.zeros(len(epsilons))
        for span in spans(len(sample), subject.batch_size):
            rows = sample[span]
            withstood += attack_outcomes(
                APGD(0, self.steps),
                subject,
                pixels_of(rows),
                labels[rows],
                epsilons,
                seed=0,
                unbroken=fgsm.survived[rows],
            ).survived.sum(axis=0)
        curve = fgsm.accuracies * withstood / np.maximum(fgsm.survived[sample].sum(axis=0), 1)
        metrics = dict(zip(strong_metrics(epsilons), [curve.mean(), *curve], strict=True))
        return Record(metrics=finite(metrics), arrays={"strong_curve": curve})
