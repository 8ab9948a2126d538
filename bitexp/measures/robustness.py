"""Accuracy under attacks that have a budget, and the distance that the others need."""

import numpy as np

from bitexp.analysis.labels import doubts
from bitexp.attacks.robustness import Distances, Outcomes
from bitexp.data.labelled import load_pixels
from bitexp.data.scaling import unit_range
from bitexp.measures.analysis import Analysis, combined
from bitexp.records import Record, finite
from bitexp.settings.measures import robustness_metric
from bitexp.settings.values import show


def epsilon_metric(epsilon: float, attack: str = "fgsm") -> str:
    """As in fgsm_accuracy_0.05 and fgsm_accuracy_8_255."""
    return f"{attack}_accuracy_{show(float(epsilon)).replace('/', '_')}"


def check(analysis: Analysis) -> None:
    """Refuses a model whose gradient is broken, and tries the user's own attacks on one image."""
    subject, options = analysis.subject, analysis.options
    subject.require_gradients()
    for name in options.attack_functions:
        pixels = load_pixels(analysis.pictures(np.arange(1)), analysis.pipeline.framing)
        attack = options.attack(name, max(options.epsilons))
        attack.perturb(subject, unit_range(pixels.to(subject.device)), None, [options.seed])


def measure(analysis: Analysis) -> Record:
    """For each attack, its accuracy curve and the mean of that, or else its distance."""
    rows, options, pipeline = analysis.judged_rows, analysis.options, analysis.pipeline
    analysis.subject.require_gradients()
    pictures, targets = analysis.pictures(rows), analysis.targets(rows)
    records = [Record(notes=doubts(targets, pipeline.predictions(pictures)))]
    for name in options.attack_names:
        attack = options.attack(name, 0)
        if options.kind_of(name).has_epsilon:
            outcomes = pipeline.outcomes(attack, pictures, targets, options.epsilons)
            records.append(_curve_record(name, outcomes, options.epsilons))
        else:
            records.append(_distance_record(name, pipeline.distances(attack, pictures, targets)))
    return combined(records)


def _curve_record(attack: str, outcomes: Outcomes, epsilons: tuple[float, ...]) -> Record:
    metrics = {robustness_metric(attack): outcomes.accuracies.mean()}
    if attack == "fgsm":
        metrics["zero_gradient"] = outcomes.unmoved.mean()
    for epsilon, accuracy in zip(epsilons, outcomes.accuracies, strict=True):
        metrics[epsilon_metric(epsilon, attack)] = accuracy
    arrays = {"epsilons": np.array(epsilons), f"{attack}_curve": outcomes.accuracies}
    return Record(metrics=finite(metrics), arrays=arrays)


def _distance_record(attack: str, distances: Distances) -> Record:
    """Failures count as infinitely far: leaving them out would make a model look frailer."""
    lengths = distances.l2[~np.isnan(distances.l2)]
    if not len(lengths):
        return Record(notes=[f"{attack} skipped: no image is rightly classified"])
    median, success = np.median(lengths), np.isfinite(lengths).mean()
    record = Record(
        metrics=finite({f"{attack}_median_l2": median, f"{attack}_success": success}),
        arrays={f"{attack}_l2": lengths},
    )
    if np.isinf(median):
        record.notes.append(f"{attack} has no median L2: it fooled {success:.0%} of the images")
    return record
