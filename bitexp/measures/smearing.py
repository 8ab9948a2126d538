"""Smearing as a record, with the counts that make it comparable."""

import numpy as np

from bitexp.errors import NotApplicableError
from bitexp.measures.analysis import Analysis
from bitexp.models.layers import Site
from bitexp.modularity.relay import greedy_removal
from bitexp.modularity.smearing import smearing
from bitexp.records import NOT_ENOUGH_DATA, Record

SMEARING_METRICS = (
    *("smearing", "smearing_column", "smearing_pairwise", "smearing_shuffled"),
    *("smearing_images", "smearing_classes", "smearing_nodes", "unique_states"),
)


def smearing_record(
    hidden: np.ndarray,
    labels: np.ndarray,
    *,
    shuffle_seed: int | None,
    predictions: np.ndarray | None = None,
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


def informative_units(activations: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The sorted indices of the units that ANOVA's F, against the class, ranks highest."""
    centred = activations - activations.mean(axis=0, dtype=float).astype(activations.dtype)
    between = sum(
        centred[labels == c].sum(axis=0, dtype=float) ** 2 / np.sum(labels == c)
        for c in np.unique(labels)
    )
    total = np.einsum("ij,ij->j", centred, centred, dtype=float)
    return np.sort(np.argsort(-between / np.maximum(total, 1e-20), kind="stable")[:count])


def _site(analysis: Analysis) -> Site:
    name, subject = analysis.options.relay_layer, analysis.subject
    site = subject.latent if name is None else subject.choose_site(name)
    if site is None:
        raise NotApplicableError("no hidden layer was found; name one as relay_layer")
    return site


def check(analysis: Analysis) -> None:
    """Refuses a ``relay_layer`` that is not there."""
    _site(analysis)


def measure(analysis: Analysis) -> Record:
    """Smearing on the test side, of the units that the training side ranks highest."""
    site, test, labels = _site(analysis), analysis.is_test, analysis.class_of
    if test.all() or not test.any():
        raise NotApplicableError(f"{NOT_ENOUGH_DATA}: it needs training and test images")
    units = analysis.pipeline.units(analysis.pictures(np.arange(len(test))), site)
    nodes = informative_units(units[~test], labels[~test], analysis.options.units)
    record = smearing_record(
        units[test][:, nodes], labels[test], shuffle_seed=analysis.options.seed
    )
    record.tags["bitexp.relay_layer"] = site.name
    record.arrays |= {"relay_units": nodes, "relay_rows": np.flatnonzero(test)}
    return record
