"""Figures that lead back to images and units: misassigned pictures, and selected bits."""

from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bitexp.records import AssignmentRow, Record
from bitexp.reports.document import Section
from bitexp.reports.drawing import matrix, panels, wrapped

_PICTURES_IN_A_ROW = 8


def misassigned_sections(record: Record, prefix: str = "", owner: str = "") -> list[Section]:
    """A section for each partition whose misassigned pictures the record holds."""
    if "misassigned" not in record.tables:
        return []
    partitions = defaultdict(list)
    pictures = record.arrays.get("misassigned/pictures", np.empty(0))
    for row, picture in zip(record.tables["misassigned"], pictures, strict=True):
        partitions[row["partition"]].append((row, picture))
    title = f"Misassigned images{owner and f' of {owner}'}"
    text = (
        "Test images in another group's cluster: each has its class above the group that it "
        "joined. At most 24 are drawn; assignments.csv lists every image."
    )
    return [
        Section(
            f"{prefix}misassigned_{number}",
            f"{title}: {name if len(name) < 120 else f'{name[:117]}...'}",
            text,
            partial(_contact_sheet, shown),
            [{name: row[name] for name in ("file", "class", "assigned")} for row, _ in shown],  # type: ignore[literal-required]
        )
        for number, (name, shown) in enumerate(partitions.items(), 1)
    ] or [Section(f"{prefix}misassigned", title, "At the last layer, none is misassigned.")]


def _contact_sheet(shown: list[tuple[AssignmentRow, np.ndarray]]) -> Figure:
    """Laying out two dozen panels costs more than drawing them, so each has a fixed place."""
    columns = min(len(shown), _PICTURES_IN_A_ROW)
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(1.3 * columns, 1.6 * rows))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1.3 * columns), ylim=(1.6 * rows, 0))
    axes.set_axis_off()
    for index, (row, picture) in enumerate(shown):
        left, top = 1.3 * (index % columns) + 0.07, 1.6 * (index // columns) + 0.38
        axes.imshow(picture, extent=(left, left + 1.16, top + 1.16, top), aspect="auto")
        caption = f"{row['class'][:20]}\n\N{RIGHTWARDS ARROW} {row['assigned'][:18]}"
        axes.text(left + 0.58, top - 0.03, caption, ha="center", va="bottom", fontsize=7.5)
    return figure


def bit_maps(records: dict[str, Record]) -> Figure:
    """For each record, its selected bits by their place in the image and by their channel."""
    figure, axes = panels(2 * len(records), 4, (2.7, 2.4))
    for places, channels, (label, record) in zip(
        axes[::2], axes[1::2], records.items(), strict=True
    ):
        depth, *grid = record.arrays["layer_shape"].tolist()
        rows = record.tables["selected_bits"]
        channel, row, column = np.array([(r["channel"], r["row"], r["column"]) for r in rows]).T
        counts = np.zeros(grid)
        np.add.at(counts, (row[row >= 0], column[row >= 0]), 1)
        matrix(places, counts, "selected bits", vmin=0)
        unplaced = f"; {np.sum(row < 0)} more in class tokens" if (row < 0).any() else ""
        places.set(xlabel=f"column{unplaced}", ylabel="row", title=wrapped(label, 30))
        places.locator_params(integer=True, min_n_ticks=1)
        used, bits = np.unique(channel, return_counts=True)
        channels.vlines(used, 0, bits, color="black", linewidth=0.8)
        title = f"{len(used)} of {depth} channels"
        channels.set(
            xlabel="channel", ylabel="selected bits", title=title, ylim=(0, None), xlim=(-1, depth)
        )
    return figure
