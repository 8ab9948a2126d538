"""Relay information: which hidden nodes carry which class (Sardar et al. 2023)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitexp.arrays import as_array
from bitexp.errors import InputError, NotApplicableError, unknown
from bitexp.modularity.binarise import two_means
from bitexp.modularity.collapse import refuse_collapsed
from bitexp.modularity.greedy import (
    distinct_states,
    remove_by_coinformation,
    remove_by_mutual_information,
)
from bitexp.threads import parallel_map

MOST_NODES = 1024
_EMPTY_ROW = 1e-9


@dataclass(frozen=True)
class Removal:
    """For each class, the nodes in order of removal and the measure after 0..N removals."""

    order: np.ndarray
    values: np.ndarray
    unique_share: float

    def matrix(self, form: str = "accumulated") -> np.ndarray:
        """The functional association matrix M, ``[class, node]``."""
        if form == "accumulated":
            # A node gains the loss so far at every removal that it survives.
            losses = self.values[:, 1:2] - self.values[:, 1:]
            entries = np.cumsum(losses, axis=1) - losses
            peaks = entries.max(axis=1, keepdims=True)
            entries = np.divide(
                entries, peaks, out=np.zeros_like(entries), where=peaks >= _EMPTY_ROW
            )
        elif form == "removal":
            entries = np.maximum(-np.diff(self.values, axis=1), 0)
        else:
            raise unknown("matrix form", form, ("accumulated", "removal"))
        return np.take_along_axis(entries, np.argsort(self.order, axis=1), axis=1)


def greedy_removal(
    activations: Any, labels: Any, *, measure: str = "mutual", predictions: Any = None
) -> Removal:
    """Binarises ``[image, node]`` activations and removes nodes greedily, class by class."""
    activations, labels = as_array(activations), as_array(labels)
    _check(activations, labels)
    classes, members = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise NotApplicableError("relay information needs at least two classes")
    activations = activations.astype(np.result_type(activations, np.float32), copy=False)
    refuse_collapsed(activations, "the hidden values")
    bits = two_means(activations)
    # Random 63-bit names serve any number of nodes; two states share one with odds of 2^-63.
    flips: np.ndarray = np.random.default_rng(0).integers(2**63, size=[bits.shape[1]])
    states, names, state_of = distinct_states(np.ascontiguousarray(bits), flips)
    totals, counts = np.bincount(state_of), np.arange(len(labels) + 1)
    xlogx = counts * np.log2(np.maximum(counts, 1)) / len(labels)

    def mutual(c: int) -> tuple[np.ndarray, np.ndarray]:
        positives = np.bincount(state_of.compress(members == c), minlength=len(names))
        return remove_by_mutual_information(states, names, flips, totals, positives, xlogx)

    def coinformation(c: int) -> tuple[np.ndarray, np.ndarray]:
        cell = 2 * (members == c) + (as_array(predictions) == classes[c])
        cells = np.bincount(4 * state_of + cell, minlength=4 * len(names)).reshape(-1, 4)
        return remove_by_coinformation(states, cells, xlogx)

    measures = {"mutual": mutual, "coinformation": coinformation}
    if measure not in measures:
        raise unknown("relay measure", measure, measures)
    if measure == "coinformation" and as_array(predictions).shape != labels.shape:
        raise InputError("co-information needs predictions=, one for each image")
    order, values = zip(*parallel_map(measures[measure], range(len(classes))), strict=True)
    return Removal(np.array(order), np.array(values), len(names) / len(labels))


def relay_matrix(
    hidden_activations: Any,
    labels: Any,
    *,
    measure: str = "mutual",
    form: str = "accumulated",
    predictions: Any = None,
) -> np.ndarray:
    """The ``[class, node]`` matrix M of how much each node relays of each class.

    Rows follow the sorted labels. The defaults are the published protocol; the described one is
    ``measure="coinformation", form="removal"``, and needs the network's ``predictions``.
    """
    removal = greedy_removal(hidden_activations, labels, measure=measure, predictions=predictions)
    return removal.matrix(form)


def _check(activations: np.ndarray, labels: np.ndarray) -> None:
    if activations.ndim != 2 or not activations.size or labels.shape != activations.shape[:1]:
        raise InputError(
            "expected activations of shape (images, nodes) and one label an image, "
            f"got {activations.shape} and {labels.shape}"
        )
    if activations.shape[1] > MOST_NODES:
        raise InputError(f"{activations.shape[1]} nodes are too many; select at most {MOST_NODES}")
    if not np.isfinite(activations).all():
        raise InputError("the activations hold NaN or infinity")
