"""The plain data that flows from experiments to tracking and reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Scalar = str | int | float | bool
Point = dict[str, Any]
Table = list[dict[str, Any]]

NOT_ENOUGH_DATA = "not enough data"


@dataclass
class Record:
    """One result: a network, a trial or a sweep.

    An array named ``group/name`` is logged in ``group.safetensors``, any other in
    ``arrays.safetensors``. A value that could not be measured is absent, and ``notes`` says why.
    """

    name: str = ""
    key: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    histories: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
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
    return {f"{prefix}/{name}": array for name, array in arrays.items()}
