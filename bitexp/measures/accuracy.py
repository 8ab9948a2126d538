"""The share of images that the model classifies rightly."""

import numpy as np

from bitexp.analysis.labels import doubts
from bitexp.measures.analysis import Analysis
from bitexp.records import Record, finite


def measure(analysis: Analysis) -> Record:
    """Top-1 accuracy, and the number of images that it is on."""
    rows = analysis.judged_rows
    targets = analysis.targets(rows)
    predictions = analysis.pipeline.predictions(analysis.pictures(rows))
    metrics = {"accuracy": np.mean(predictions == targets), "accuracy_images": len(rows)}
    return Record(metrics=finite(metrics), notes=doubts(targets, predictions))
