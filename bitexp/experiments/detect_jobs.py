"""What is done with a sweep's detectors once they are fitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bitexp.analysis.ranking import MEASURES, weighted_measures
from bitexp.detection.detector import Detector
from bitexp.experiments.base import Progress
from bitexp.experiments.image_jobs import under_lightning
from bitexp.measures.adaptive import attack_adaptively
from bitexp.measures.detection import DetectionTask
from bitexp.records import Point, Record, Table
from bitexp.store import Store


@dataclass(frozen=True)
class AttackAdaptively:
    """A job that attacks the detector whose record is under ``fitted``."""

    task: DetectionTask
    fitted: str
    key: str
    epsilon: float
    steps: int
    images: int

    @property
    def units(self) -> int:
        """Its images."""
        return min(self.images, int(self.task.design.is_test.sum()))

    def run(self, store: Store, progress: Progress) -> None:
        """Stores the attack's result. Each image is kept as it is made."""
        task = replace(
            self.task, pipeline=under_lightning(self.task.pipeline, progress, self.units)
        )
        fitted = store.get_record(self.fitted)
        record = attack_adaptively(
            task, fitted, epsilon=self.epsilon, steps=self.steps, images=self.images
        )
        store.put_record(replace(record, key=self.key))


def _condition(trial: Record) -> str:
    levels = trial.metrics.get("grey_levels")
    return trial.params["attack"] + ("" if levels is None else f" {levels:g}/255")


def transfer_rows(trials: list[Record], task_of: Callable[[Point], DetectionTask]) -> Table:
    """Each of the trials' detectors, measured on the test pairs of each of their attacks."""
    detectors = [Detector.from_arrays(trial.group("detector")) for trial in trials]
    rows = []
    for condition, tested in {_condition(trial): trial for trial in trials}.items():
        pairs, all_scores = task_of(tested.params).detection().scores_of(detectors)
        for trained, scores in zip(trials, all_scores, strict=True):
            measures = weighted_measures(pairs.truth, scores, np.ones((1, len(scores))))[:, 0]
            names = [n for n in ("weights", "features", "layer", "k") if n in trained.params]
            rows.append(
                {name: trained.params[name] for name in names}
                | {"trained_on": _condition(trained), "tested_on": condition}
                | dict(zip(MEASURES, measures.tolist(), strict=True))
            )
    return rows
