"""The plain data that flows from experiments to tracking and reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np

Point = dict[str, Any]
Table = list[dict[str, Any]]

NOT_ENOUGH_DATA = "not enough data"
# Holds the reason on a run that failed or was interrupted.
FAILURE_TAG = "bitexp.stopped"
# Holds one sentence on what a run found.
FINDING_TAG = "bitexp.finding"


class LayerRow(TypedDict):
    """A row of the table ``layers``. Accuracies are means over the comparisons."""

    layer: int
    name: str
    k: int
    fiedler_accuracy: NotRequired[float]
    fiedler_train_accuracy: NotRequired[float]
    fiedler_chance_accuracy: NotRequired[float]
    probe_accuracy: NotRequired[float]


# A row of the tables ``assignments`` and ``misassigned``: a test image, its cluster, and the group
# that the cluster is matched to. Tables of several partitions also say which each row is from.
AssignmentRow = TypedDict(
    "AssignmentRow",
    {
        "file": str,
        "class": str,
        "cluster": int,
        "group": str,
        "assigned": str,
        "misassigned": bool,
        "partition": NotRequired[str],
        "layer": NotRequired[int],
    },
)


class BitRow(TypedDict):
    """A row of the table ``selected_bits``. A class token is at row and column -1."""

    bit: int
    channel: int
    row: int
    column: int


class ScoreRow(TypedDict):
    """A row of the table ``scores``: a test image that is clean, attacked, noise or harmless.

    ``change`` names the attack or the harmless change.
    """

    image: str
    kind: str
    change: str
    score: float


class FlaggedRow(TypedDict):
    """A row of the table ``flagged``: the share of one version of the test images that is flagged.

    With ``left_out``, the method was fitted without that attack.
    """

    images: str
    is_attack: bool
    left_out: bool
    method: str
    count: int
    flagged: float
    low: float
    high: float


class SimilarityRow(TypedDict):
    """A row of the table ``cka``: a layer of one model and a layer of another."""

    model_a: str
    layer_a: int
    model_b: str
    layer_b: int
    cka: float | None


class DetectorRow(TypedDict):
    """The one row of the table ``detector``: the model that a detector reads, and how.

    ``model`` is ``None`` for a live module, and ``framing`` for data that was not pictures.
    """

    model: str | None
    weights: str | None
    weights_digest: str
    precision: str
    features: str
    layers: list[str]
    false_positive_rate: float | None
    mean: list[float]
    std: list[float]
    framing: dict[str, Any] | None


class Tables(TypedDict, total=False):
    """Every table that a record can hold. Each is also logged as a CSV file."""

    layers: list[LayerRow]
    comparisons: Table
    groups: Table
    assignments: list[AssignmentRow]
    misassigned: list[AssignmentRow]
    selected_bits: list[BitRow]
    scores: list[ScoreRow]
    flagged: list[FlaggedRow]
    detector: list[DetectorRow]
    transfer: Table
    cka: list[SimilarityRow]


@dataclass
class Record:
    """One result: an analysis of a model, a network, a trial or a sweep.

    A value that could not be measured is absent, and ``notes`` says why.

    Attributes:
        name: The run's name.
        key: A digest of everything that decides the result.
        params: The settings, or the swept values, that it was made with.
        metrics: Its numbers, all finite.
        tags: Its facts that are text, such as ``bitexp.relay_layer``.
        notes: Sentences on what was skipped or should be doubted.
        histories: Curves, as pairs of a step and a value.
        arrays: One named ``group/name`` is logged in ``group.safetensors``, any other in
            ``arrays.safetensors``.
        tables: Lists of rows, as ``Tables`` declares them.
        children: A sweep's trials, or a trial's networks.
        run_id: Its MLflow run, once it has one.
    """

    name: str = ""
    key: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    histories: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    tables: Tables = field(default_factory=lambda: Tables())
    children: list["Record"] = field(default_factory=list)
    run_id: str = ""

    def plain(self) -> dict[str, Any]:
        """The fields that JSON can hold; ``Record(**plain)`` restores them."""
        names = ("name", "key", "params", "metrics", "tags", "notes", "histories", "tables")
        return {name: getattr(self, name) for name in names}

    def absorb(self, other: "Record") -> None:
        """Adds another record's results to this one's."""
        for name in ("metrics", "tags", "histories", "arrays", "tables"):
            getattr(self, name).update(getattr(other, name))
        self.notes += other.notes

    def group(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays named ``prefix/...``, without the prefix."""
        start = f"{prefix}/"
        return {k.removeprefix(start): v for k, v in self.arrays.items() if k.startswith(start)}


def finite(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The values that are real numbers, as floats."""
    return {
        prefix + name: float(value)
        for name, value in metrics.items()
        if value is not None and math.isfinite(value)
    }


def grouped(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays, named so that they are logged in one file of their own."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}
