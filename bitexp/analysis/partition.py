"""How well the Fiedler partition of selected bits recovers known groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln

from bitexp.bits.fiedler import Laplacian, Partition, fiedler_partition
from bitexp.bits.packed import Bits
from bitexp.bits.probe import probe_predictions
from bitexp.bits.rdm import hamming_rdm
from bitexp.bits.selection import chi_square, top_columns
from bitexp.errors import InputError, listing
from bitexp.records import NOT_ENOUGH_DATA, Record, finite

_PERMUTATIONS = 200
_RDM_IMAGES = 400
_PREFIXES = {"test": "fiedler_", "train": "fiedler_train_"}
_FEWEST_IMAGES_A_GROUP = 2
_SIGNIFICANCE = 0.05
# Clusters are lopsided if this share of the images would have to move to give them the groups'
# sizes, or if one has less than this share of the size that it should have.
_MISPLACED_SHARE, _STUNTED_SHARE = 0.2, 0.25
# How far in balanced accuracy a partition must fall behind the probe to have missed something.
_BEHIND_THE_PROBE = 0.1


def partition_metrics(groups: int) -> list[str]:
    """The names that ``partition_records`` can log."""
    kinds = ["accuracy", "balanced_accuracy", "chance_accuracy", "sign_accuracy", "gap", "flagged"]
    kinds += ["images", *(f"group_{group + 1}_accuracy" for group in range(groups))]
    return [*(prefix + kind for prefix in _PREFIXES.values() for kind in kinds), "probe_accuracy"]


def matched_groups(clusters: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """For each image, its cluster's group under the best one-to-one matching of the two."""
    table = np.bincount(groups * count + clusters, minlength=count * count).reshape(count, count)
    cluster_of_group = linear_sum_assignment(table, maximize=True)[1]
    return np.argsort(cluster_of_group)[clusters]


def matched_hits(clusters: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each group's images in its own cluster, under the best assignment of clusters to groups."""
    return np.bincount(groups[matched_groups(clusters, groups, count) == groups], minlength=count)


def partition_records(
    bits: Bits,
    groups: np.ndarray,
    is_test: np.ndarray,
    ks: Sequence[int],
    seed: int,
    *,
    laplacian: Laplacian = "normalised",
) -> list[Record]:
    """One record for each k. Bits are scored, and the probe is fitted, on the training side alone.

    A side with fewer than two images a group has no accuracies. The arrays ``clusters``,
    ``assigned`` (the group that the cluster is matched to), ``groups`` and ``fiedler_vector``
    always have an entry for each test image.
    """
    if is_test.all() or not is_test.any():
        raise InputError("a partition needs both training and test images")
    count, records = int(groups.max()) + 1, []
    scores = chi_square(bits[~is_test], groups[~is_test])
    for k in ks:
        columns = top_columns(scores, k)
        chosen, record = bits.take(columns), Record(arrays={"selected_bits": columns})
        probe_found = None
        if _has_enough(groups[is_test], count):
            predicted = probe_predictions(chosen[~is_test], groups[~is_test], chosen[is_test])
            record.metrics["probe_accuracy"] = float(np.mean(predicted == groups[is_test]))
            probe_found = _balanced_accuracy_beyond_chance(predicted, groups[is_test], count)
        for name, rows in (("train", ~is_test), ("test", is_test)):
            side = _Side(name, chosen[rows], groups[rows], count, laplacian)
            record.absorb(side.record(seed, probe_found))
        by_group = np.flatnonzero(is_test)[np.argsort(groups[is_test], kind="stable")]
        shown = by_group[:: -(-len(by_group) // _RDM_IMAGES)]
        record.arrays["rdm"] = hamming_rdm(chosen[shown]).astype(np.float32)
        record.arrays["rdm_groups"] = groups[shown]
        records.append(record)
    return records


class _Side:
    """The partition of the training images or of the test images."""

    def __init__(
        self, name: str, bits: Bits, groups: np.ndarray, count: int, laplacian: Laplacian
    ) -> None:
        self.name, self.groups, self.count = name, groups, count
        self.collapsed = len(bits) > 1 and bool((bits.words == bits.words[0]).all())
        self.partition: Partition | None = None
        if self.collapsed:
            # Any split would follow the order of the images, and that may follow the groups.
            self.clusters = np.zeros(len(bits), np.int64)
        elif len(bits) < count:
            self.clusters = np.arange(len(bits))
        else:
            self.partition = fiedler_partition(bits, count, laplacian)
            self.clusters = self.partition.labels
        self.assigned = matched_groups(self.clusters, groups, count)
        self.recalls = _recalls(self.assigned, groups, count)

    def record(self, seed: int, probe_found: float | None) -> Record:
        """``probe_found`` is the probe's balanced accuracy, if that is beyond chance."""
        notes, images = self._faults(probe_found), len(self.groups)
        metrics: dict[str, Any] = {
            "gap": self.partition.gap if self.partition else 0,
            "flagged": bool(notes),
            "images": images,
        }
        if not _has_enough(self.groups, self.count):
            notes.append(
                f"{NOT_ENOUGH_DATA}: the {self.name} side has {images} images for {self.count} "
                f"groups, and its accuracies need {_FEWEST_IMAGES_A_GROUP} images a group."
            )
        else:
            metrics |= self._accuracies(seed)
            if (luck := _chance_of_a_perfect_split(self.groups)) > _SIGNIFICANCE:
                notes.append(
                    f"With {images} {self.name} images even a perfect split cannot be told from "
                    f"chance, which gives one {luck:.0%} of the time."
                )
        record = Record(metrics=finite(metrics, _PREFIXES[self.name]), notes=notes)
        if self.name == "test":
            record.arrays = {
                "fiedler_vector": self.partition.vector if self.partition else np.zeros(images),
                "clusters": self.clusters,
                "assigned": self.assigned,
                "groups": self.groups,
            }
        return record

    def _accuracies(self, seed: int) -> dict[str, Any]:
        groups, count, rng = self.groups, self.count, np.random.default_rng(seed)
        shuffled = (rng.permutation(groups) for _ in range(_PERMUTATIONS))
        chance = np.mean([matched_hits(self.clusters, each, count).sum() for each in shuffled])
        metrics = {
            "accuracy": np.mean(self.assigned == groups),
            "balanced_accuracy": np.nanmean(self.recalls),
            "chance_accuracy": chance / len(groups),
            **{f"group_{group + 1}_accuracy": share for group, share in enumerate(self.recalls)},
        }
        if count > 2 and count.bit_count() == 1:
            patterns = self.partition.sign_labels if self.partition else self.clusters
            metrics["sign_accuracy"] = matched_hits(patterns, groups, count).sum() / len(groups)
        return metrics

    def _faults(self, probe_found: float | None) -> list[str]:
        """A note for each reason not to trust this partition."""
        if self.collapsed:
            return [
                f"The selected bits are the same for every {self.name} image, so any partition is "
                "arbitrary: the network has collapsed, or the images are copies of one."
            ]
        if self.partition is None:
            return []
        notes = []
        if self.partition.disconnected:
            notes.append(f"The graph of the {self.name} images is disconnected.")
        if self.partition.degenerate:
            notes.append(f"The {self.name} partition is arbitrary: two eigenvalues are equal.")
        balanced = np.nanmean(self.recalls)
        sizes, group_sizes = (
            np.sort(np.bincount(labels, minlength=self.count))
            for labels in (self.clusters, self.groups)
        )
        missed = probe_found is not None and probe_found - balanced > _BEHIND_THE_PROBE
        if missed and _is_lopsided(sizes, group_sizes):
            cause = (
                "the unnormalised Laplacian spends eigenvectors on outliers; try the normalised one"
                if self.partition.laplacian == "unnormalised"
                else "outliers or some other difference between the images outweigh the groups"
            )
            notes.append(
                f"The {self.name} clusters are lopsided (sizes {listing(sizes[::-1])}), with a "
                f"balanced accuracy of {balanced:.2f} where a linear probe has {probe_found:.2f}. "
                f"The partition failed, not the bits: {cause}."
            )
        return notes


def _has_enough(groups: np.ndarray, count: int) -> bool:
    return len(groups) >= _FEWEST_IMAGES_A_GROUP * count


def _recalls(predicted: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each group's share of right answers; NaN for a group without images."""
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, predicted == groups, count) / np.bincount(groups, None, count)


def _balanced_accuracy_beyond_chance(
    predicted: np.ndarray, groups: np.ndarray, count: int
) -> float | None:
    """The balanced accuracy, or None if it is within two standard errors of guessing."""
    sizes, chance = np.unique(groups, return_counts=True)[1], 1 / count
    error = np.sqrt(chance * (1 - chance) * np.sum(1 / sizes)) / len(sizes)
    balanced = float(np.nanmean(_recalls(predicted, groups, count)))
    return balanced if balanced > chance + 2 * error else None


def _is_lopsided(cluster_sizes: np.ndarray, group_sizes: np.ndarray) -> bool:
    """Both are sorted, so that clusters as uneven as the groups themselves do not count."""
    misplaced = np.maximum(cluster_sizes - group_sizes, 0).sum() / group_sizes.sum()
    stunted = cluster_sizes < _STUNTED_SHARE * group_sizes
    return bool(misplaced >= _MISPLACED_SHARE or stunted.any())


def _chance_of_a_perfect_split(groups: np.ndarray) -> float:
    """The share of all orders of the labels that make the same split."""
    sizes = np.unique(groups, return_counts=True)[1]
    # Images can change places within a group, and groups of one size with each other.
    interchangeable = np.concatenate([sizes, np.unique(sizes, return_counts=True)[1]])
    return float(np.exp(gammaln(interchangeable + 1).sum() - gammaln(len(groups) + 1)))
