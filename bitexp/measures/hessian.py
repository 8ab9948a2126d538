"""H_c as a record."""

import numpy as np

from bitexp.measures.analysis import Analysis
from bitexp.models.head import Head
from bitexp.modularity.hessian import mean_correlation
from bitexp.records import Record

_IMAGES_A_CLASS = 100


def hessian_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """100 random images of each class, or all of a class that has fewer."""
    rng = np.random.default_rng(seed)
    members = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return np.concatenate([rng.permutation(rows)[:_IMAGES_A_CLASS] for rows in members])


def hessian_record(head: Head, inputs: np.ndarray, labels: np.ndarray) -> Record:
    """H_c of a head on its inputs, with the layers that it covers."""
    matrix = head.correlations(inputs, labels)
    return Record(
        metrics={"h_c": mean_correlation(matrix)},
        tags={"bitexp.h_c_layers": ", ".join(name or "the model's own" for name in head.modules)},
        arrays={"hessian_correlations": matrix},
    )


def measure(analysis: Analysis) -> Record:
    """H_c on all images or, as in the paper, on the training side of data that has its own."""
    head = analysis.subject.head
    offered = np.flatnonzero(~analysis.is_test | (not analysis.has_own_split))
    rows = offered[hessian_rows(analysis.class_of[offered], analysis.options.seed)]
    targets = analysis.targets(rows)
    return hessian_record(
        head, analysis.pipeline.units(analysis.pictures(rows), head.start), targets
    )
