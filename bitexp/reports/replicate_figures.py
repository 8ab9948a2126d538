"""Figures for any sweep whose trials are replicate networks."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.analysis.convergence import CONTROL
from bitexp.records import Record
from bitexp.reports.drawing import (
    WIDE_RANGE,
    curve,
    legend,
    line_style,
    panels,
    plain_panel,
    wrapped,
)
from bitexp.reports.headings import heading
from bitexp.reports.networks import Layout, against_first, sample, values_of
from bitexp.reports.statistics import mean_interval, spearman
from bitexp.settings.values import show


def _name(metric: str) -> str:
    return heading(metric.removeprefix(CONTROL))


def trial_figure(trial: Record) -> Figure | None:
    """Accuracy under both attacks against epsilon, over a trial's networks."""
    if "fgsm_curves" not in trial.arrays:
        return None
    figure, axes = plain_panel()
    for index, (name, label) in enumerate((("fgsm", "FGSM"), ("strong", "strong attack"))):
        curves = trial.arrays[f"{name}_curves"]
        band = curves.min(axis=0), curves.max(axis=0)
        curve(axes, trial.arrays["fgsm_epsilons"], curves.mean(axis=0), index, label, band)
    title = f"{wrapped(trial.name, 60)}\nmean and range of {len(curves)} networks"
    axes.set(xlabel="epsilon", ylabel="accuracy under attack", ylim=(0, 1), title=title)
    legend(axes, loc="upper right")
    return figure


def means(
    axes: Axes, layout: Layout, series: list[Record], metric: str, index: int, label: str
) -> None:
    """A series' means along the axis, with their intervals."""
    samples = [sample(trial, metric) for trial in series]
    centres = [values.mean() if len(values) else np.nan for values in samples]
    intervals = [e[1:3] if (e := mean_interval(values)) else (np.nan, np.nan) for values in samples]
    curve(axes, list(map(layout.position, series)), centres, index, label, np.transpose(intervals))


def label_axis(axes: Axes, layout: Layout, *, effective: bool = True) -> None:
    """Names the axis, and gives it the scale and the ticks that its values call for."""
    axes.set_xlabel(layout.title)
    values = layout.values()
    if isinstance(values[0], str | bool):
        places = range(len(values)) if isinstance(values[0], str) else values
        axes.set_xticks(places, [wrapped(show(value), 14) for value in values])
        return
    values, least = sorted(values), min((value for value in values if value > 0), default=np.inf)
    if values[0] >= 0 and values[-1] >= WIDE_RANGE * least:
        axes.set_xscale("symlog", linthresh=least)
        ticks = values[:: -(-len(values) // 7)]
        axes.set_xticks(ticks, map(show, ticks))
        axes.minorticks_off()
    if layout.axis == "rate" and effective:
        rates = {
            t.params["rate"]: t.metrics.get("effective_rate", t.params["rate"])
            for t in layout.trials
        }
        if not np.allclose(list(rates), list(rates.values())):
            ticks = values[:: -(-len(values) // 4)]
            axes.set_xticks(ticks, [f"{rate:g}\n({rates[rate]:.2f})" for rate in ticks])
            axes.set_xlabel("dropout rate (effective rate)")


def trend(axes: Axes, layout: Layout, metric: str, title: str = "", *, dots: bool = False) -> None:
    """Means and intervals. + and - mark a difference from the first value, at raw p < 0.05."""
    for index, (label, series) in enumerate(layout.series.items()):
        means(axes, layout, series, metric, index, label)
        colour = line_style(index)["color"]
        if dots:
            points = [(layout.position(t), v) for t in series for v in sample(t, metric)]
            axes.plot(
                *np.reshape(points, (-1, 2)).T,
                ".",
                color=colour,
                alpha=0.2,
                markersize=3,
                rasterized=True,
            )
        for trial, test in zip(
            series, against_first(series, metric) if metric != "epochs" else [], strict=False
        ):
            if test and test[0].p is not None and test[0].p < 0.05:
                where: dict = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
                sign = "+" if test[0].value > 0 else "\N{MINUS SIGN}"
                axes.text(layout.position(trial), 1 - 0.05 * index, sign, color=colour, **where)
    axes.margins(y=0.12)
    axes.set(ylabel=_name(metric), title=title)
    label_axis(axes, layout)
    legend(axes)


def scatter(axes: Axes, layout: Layout, x: str, y: str, title: str) -> None:
    """A dot for each network, with a fitted line and the rank correlation."""
    pairs = values_of(layout.trials, x, y)
    axes.plot(*pairs.T, ".", color="0.3", alpha=0.5, markersize=4, rasterized=True)
    if estimate := spearman(pairs):
        ends = np.array([pairs[:, 0].min(), pairs[:, 0].max()])
        axes.plot(
            ends,
            np.polyval(np.polyfit(pairs[:, 0], pairs[:, 1], 1), ends),
            **line_style(1, marker=""),
        )
        title += f"  Spearman {estimate.value:.2f} [{estimate.low:.2f}, {estimate.high:.2f}]"
    axes.set(xlabel=_name(x), ylabel=_name(y), title=title)


def trends(layout: Layout, metrics: list[str]) -> Figure:
    """A panel for each metric along the axis, with a dot for each network."""
    figure, axes = panels(len(metrics))
    for each, metric in zip(axes, metrics, strict=True):
        trend(each, layout, metric, dots=True)
    return figure


def scatters(layout: Layout, pairs: list[tuple[str, str]]) -> Figure:
    """A panel for each pair of metrics."""
    figure, axes = panels(len(pairs), 2, (4.2, 3))
    for each, pair in zip(axes, pairs, strict=True):
        scatter(each, layout, *pair, "")
    return figure
