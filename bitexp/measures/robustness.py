"""Accuracy under FGSM and PGD."""

import numpy as np

from bitexp.analysis.labels import doubts
from bitexp.measures.analysis import Analysis
from bitexp.records import Record, finite
from bitexp.settings.values import show


def epsilon_metric(epsilon: float, attack: str = "fgsm") -> str:
    """As in fgsm_accuracy_0.05 and fgsm_accuracy_8_255."""
    return f"{attack}_accuracy_{show(float(epsilon)).replace('/', '_')}"


def check(analysis: Analysis) -> None:
    """Refuses a model whose gradient is broken."""
    analysis.subject.require_gradients()


def measure(analysis: Analysis) -> Record:
    """The accuracy at each epsilon under both attacks, and its means."""
    rows, epsilons = analysis.judged_rows, analysis.options.epsilons
    analysis.subject.require_gradients()
    pictures, targets = analysis.pictures(rows), analysis.targets(rows)
    fgsm = analysis.pipeline.outcomes("fgsm", pictures, targets, epsilons)
    pgd = analysis.pipeline.outcomes("pgd", pictures, targets, epsilons)
    metrics = {
        "robustness": fgsm.accuracies.mean(),
        "pgd_robustness": pgd.accuracies.mean(),
        "zero_gradient": fgsm.unmoved.mean(),
    }
    arrays = {"epsilons": np.array(epsilons)}
    for attack, outcomes in (("fgsm", fgsm), ("pgd", pgd)):
        arrays[f"{attack}_curve"] = outcomes.accuracies
        for epsilon, accuracy in zip(epsilons, outcomes.accuracies, strict=True):
            metrics[epsilon_metric(epsilon, attack)] = accuracy
    return Record(metrics=finite(metrics), arrays=arrays, notes=doubts(targets, fgsm.prediction))
