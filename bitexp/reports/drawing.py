"""The look of every figure. Series differ in marker and dash as well as in colour."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "lines.linewidth": 1.3,
    "image.cmap": "cividis",
    "image.interpolation": "nearest",
    "pdf.fonttype": 42,
    # A class may be named $x$.
    "text.parse_math": False,
}
# Values that span this factor are drawn on a log scale.
WIDE_RANGE = 20
# Okabe and Ito's palette for colour-blind readers.
_COLOURS = ("#000000", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_DASHES = ("-", "--", "-.", ":")


def line_style(index: int, **changes: Any) -> dict[str, Any]:
    """The colour, marker and dash of the nth series."""
    styles = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _DASHES}
    return {name: choices[index % len(choices)] for name, choices in styles.items()} | changes


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.4, 2.8), **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with so many panels, in rows of at most ``columns``."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def plain_panel() -> tuple[Figure, Axes]:
    """A trial's figure has fixed margins: laying it out would cost more than drawing it."""
    figure = Figure(figsize=(5, 3.8))
    return figure, figure.add_axes((0.14, 0.14, 0.8, 0.74))


def wrapped(text: str, width: int = 48) -> str:
    """Text on at most two lines."""
    return textwrap.fill(text, width, max_lines=2, placeholder="...")


def curve(axes: Axes, x: Any, y: Any, index: int, label: str = "", band: Any = None) -> None:
    """One series, with the lower and upper edges of its interval if it has them."""
    order, style = np.argsort(x), line_style(index)
    x, y = np.asarray(x)[order], np.array(y, float)[order]
    axes.plot(x, y, label=f" {label}" if label else None, **style)
    if band is not None:
        low, high = np.array(band, float)[:, order]
        if len(x) > 1:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
        else:
            axes.vlines(x, low, high, color=style["color"])
    if x.dtype.kind == "i":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def legend(axes: Axes, **options: Any) -> None:
    """A legend, if anything has a label."""
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**options)


def matrix(axes: Axes, values: np.ndarray, label: str = "", **options: Any) -> Any:
    """A heat map, with a colour bar if it has a label."""
    image = axes.imshow(values, **options)
    axes.spines[:].set_visible(False)
    if label:
        axes.figure.colorbar(image, ax=axes, label=label, shrink=0.85)
    return image


def rdm(
    axes: Axes, values: np.ndarray, groups: np.ndarray, names: Sequence[str], label: str = ""
) -> None:
    """Colours span the distances between different images; the diagonal would waste the scale."""
    values = values.astype(np.float32)
    matrix(
        axes, values, label, vmin=values[~np.eye(len(values), dtype=bool)].min(initial=values.max())
    )
    present, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
    middles = (starts + sizes / 2 - 0.5).tolist() if names and len(present) <= 12 else []
    labels = [wrapped(names[group].replace("+", " + "), 18) for group in present[: len(middles)]]
    many = len(labels) > 3
    axes.set_xticks(middles, labels, rotation=90 if many else 0, fontsize=6 if many else 8)
    axes.set_yticks(
        middles, labels, rotation=0 if many else 90, va="center", fontsize=6 if many else 8
    )
    axes.tick_params(length=0)
