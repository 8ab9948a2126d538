"""Smearing and H_c as records, with the counts that make them comparable."""

from typing import Any

import numpy as np
from torch import nn

from bitexp.errors import NotApplicableError
from bitexp.models.head import hessian_correlations
from bitexp.modularity.hessian import mean_correlation
from bitexp.modularity.relay import greedy_removal
from bitexp.modularity.smearing import smearing
from bitexp.records import Record

SMEARING_METRICS = (
    *("smearing", "smearing_column", "smearing_pairwise", "smearing_shuffled"),
    *("smearing_images", "smearing_classes", "smearing_nodes", "unique_states"),
)
_HESSIAN_IMAGES = 100


def smearing_record(
    hidden: np.ndarray,
    labels: np.ndarray,
    predictions: np.ndarray,
    *,
    shuffle_seed: int | None,
    measure: str = "mutual",
    matrix_form: str = "accumulated",
    form: str = "column",
) -> Record:
    """With a ``shuffle_seed``, also the smearing that the same nodes get from permuted labels."""
    removal = greedy_removal(hidden, labels, measure=measure, predictions=predictions)
    matrix = removal.matrix(matrix_form)
    metrics = {f"smearing_{each}": smearing(matrix, form=each) for each in ("column", "pairwise")}
    metrics |= {
        "smearing": metrics[f"smearing_{form}"],
        "smearing_images": len(labels),
        "smearing_classes": len(matrix),
        "smearing_nodes": hidden.shape[1],
        "unique_states": removal.unique_share,
    }
    if shuffle_seed is not None:
        shuffled = np.random.default_rng(shuffle_seed).permutation(labels)
        reference = greedy_removal(hidden, shuffled, measure=measure, predictions=predictions)
        metrics["smearing_shuffled"] = smearing(reference.matrix(matrix_form), form=form)
    arrays = {"relay_matrix": matrix, "relay_order": removal.order, "relay_values": removal.values}
    return Record(metrics=metrics, arrays=arrays)


def hessian_record(model: nn.Module, images: Any, labels: np.ndarray, seed: int) -> Record:
    """H_c on 100 random images of each class, or all of a class that has fewer."""
    rng = np.random.default_rng(seed)
    members = (np.flatnonzero(labels == label) for label in np.unique(labels))
    rows = np.concatenate([rng.permutation(m)[:_HESSIAN_IMAGES] for m in members])
    matrix, head = hessian_correlations(model, images[rows], labels[rows])
    return Record(
        metrics={"h_c": mean_correlation(matrix)},
        tags={"bitexp.h_c_layers": ", ".join(name or "the model's own" for name in head.modules)},
        arrays={"hessian_correlations": matrix},
    )


def attempt(record: Record, name: str, measure: Any) -> None:
    """Adds a measure's record to another, or notes why the measure does not apply."""
    try:
        record.absorb(measure())
    except NotApplicableError as reason:
        record.notes.append(f"{name} skipped: {reason}")


def informative_units(activations: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The sorted indices of the units that ANOVA's F, against the class, ranks highest."""
    centred = activations - activations.mean(axis=0, dtype=float)
    between = sum(
        centred[labels == c].sum(axis=0) ** 2 / np.sum(labels == c) for c in np.unique(labels)
    )
    explained = between / np.maximum(np.square(centred).sum(axis=0), 1e-20)
    return np.sort(np.argsort(-explained, kind="stable")[:count])
