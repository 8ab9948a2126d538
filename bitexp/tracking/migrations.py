"""Bringing records of earlier formats up to the present one as they are read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitexp.bits.layout import Layout
from bitexp.records import DetectorRow, Record


def _to_format_2(record: Record) -> None:
    """A detector's framing moved into a field of its own, and selected bits gained their places."""
    old: Any
    for old in record.tables.get("detector", []):
        square = {"height": old["size"], "width": old["size"]}
        framing = square | {
            "resize_height": old["resize"],
            "resize_width": old["resize"],
            "channels": old["channels"],
            "crop_mode": "center",
            "interpolation": old["interpolation"],
            "crop_rounding": "down" if old["crop_rounds_down"] else "even",
            "fill": [0, 0, 0],
            "through_damagenet": False,
        }
        record.tables["detector"] = [
            DetectorRow(
                model=old["model"],
                weights=old["weights"],
                weights_digest=old["weights_digest"],
                precision=old["precision"],
                features="selected",
                layers=[old["layer"]],
                false_positive_rate=None,
                mean=old["mean"],
                std=old["std"],
                framing=framing,
            )
        ]
    if "layer_shape" in record.arrays:
        layout = Layout.of(tuple(record.arrays["layer_shape"].tolist()), channels_last=False)
        record.arrays["layer_shape"] = np.array([layout.channels, *layout.grid])
        record.tables["selected_bits"] = layout.rows(record.arrays["selected_bits"])


# A format -> what turns a record of it into one of the next.
MIGRATIONS: dict[int, Callable[[Record], None]] = {1: _to_format_2}
