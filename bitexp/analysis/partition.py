"""How well the Fiedler partition of selected bits recovers known groups."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from bitexp.bits.fiedler import fiedler_partition
from bitexp.bits.packed import Bits
from bitexp.bits.rdm import hamming_rdm
from bitexp.bits.selection import chi_square, top_columns
from bitexp.records import Record, finite

_PERMUTATIONS = 200
_RDM_IMAGES = 400


def partition_metrics(groups: int) -> list[str]:
    """The names that ``partition_records`` can log."""
    kinds = ["accuracy", "balanced_accuracy", "chance_accuracy", "sign_accuracy", "gap", "flagged"]
    kinds += ["images", *(f"group_{group + 1}_accuracy" for group in range(groups))]
    return [prefix + kind for prefix in ("fiedler_", "fiedler_train_") for kind in kinds]


def matched_hits(clusters: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each group's images in its own cluster, under the best assignment of clusters to groups."""
    table = np.bincount(groups * count + clusters, minlength=count * count).reshape(count, count)
    return table[linear_sum_assignment(table, maximize=True)]


def partition_records(
    bits: Bits, groups: np.ndarray, is_test: np.ndarray, ks: Sequence[int], seed: int
) -> list[Record]:
    """One record for each k. Bits are scored once, on the training side alone."""
    count, records = int(groups.max()) + 1, []
    scores = chi_square(bits[~is_test], groups[~is_test])
    for k in ks:
        columns = top_columns(scores, k)
        chosen, record = bits.take(columns), Record(arrays={"selected_bits": columns})
        for side, rows in (("train", ~is_test), ("test", is_test)):
            record.absorb(_side_record(side, chosen[rows], groups[rows], count, seed))
        by_group = np.flatnonzero(is_test)[np.argsort(groups[is_test], kind="stable")]
        shown = by_group[:: -(-len(by_group) // _RDM_IMAGES)]
        record.arrays["rdm"] = hamming_rdm(chosen[shown]).astype(np.float32)
        record.arrays["rdm_groups"] = groups[shown]
        records.append(record)
    return records


def _side_record(side: str, bits: Bits, groups: np.ndarray, count: int, seed: int) -> Record:
    partition, rng = fiedler_partition(bits, count), np.random.default_rng(seed)
    hits, sizes = matched_hits(partition.labels, groups, count), np.bincount(groups)
    shuffled = (rng.permutation(groups) for _ in range(_PERMUTATIONS))
    chance = np.mean([matched_hits(partition.labels, each, count).sum() for each in shuffled])
    metrics = {
        "accuracy": hits.sum() / len(groups),
        "balanced_accuracy": np.mean(hits / sizes),
        "chance_accuracy": chance / len(groups),
        "gap": partition.gap,
        "flagged": partition.degenerate or partition.disconnected,
        "images": len(groups),
        **{f"group_{g + 1}_accuracy": share for g, share in enumerate(hits / sizes)},
    }
    if count > 2 and count.bit_count() == 1:
        metrics["sign_accuracy"] = matched_hits(partition.sign_labels, groups, count).sum() / len(
            groups
        )
    record = Record(metrics=finite(metrics, "fiedler_train_" if side == "train" else "fiedler_"))
    if partition.disconnected:
        record.notes.append(f"The graph of the {side} images is disconnected.")
    if partition.degenerate:
        record.notes.append(f"The {side} partition is arbitrary: two eigenvalues are equal.")
    if side == "test":
        record.arrays = {
            "fiedler_vector": partition.vector,
            "clusters": partition.labels,
            "groups": groups,
        }
    return record
