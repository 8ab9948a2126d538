"""The dropout paper's figures, and the control's."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record
from bitexp.reports.drawing import curve, legend, line_style, matrix, panels
from bitexp.reports.networks import SETTINGS, Layout, against_first, sample, values_of
from bitexp.reports.statistics import mean_interval, spearman
from bitexp.settings.values import show

NAMES = {"robustness": "FGSM robustness", "smearing": "smearing", "h_c": "H_c", "epochs": "epochs"}


def _means(
    axes: Axes, layout: Layout, series: list[Record], metric: str, index: int, label: str
) -> None:
    samples = [sample(trial, metric) for trial in series]
    means = [values.mean() if len(values) else np.nan for values in samples]
    intervals = [e[1:3] if (e := mean_interval(values)) else (np.nan, np.nan) for values in samples]
    curve(
        axes, [t.params[layout.axis] for t in series], means, index, label, np.transpose(intervals)
    )


def _label_axis(axes: Axes, layout: Layout, *, effective: bool = True) -> None:
    axes.set_xlabel(SETTINGS[layout.axis])
    values = sorted({trial.params[layout.axis] for trial in layout.trials})
    if layout.axis == "weight_decay":
        axes.set_xscale("symlog", linthresh=min(value for value in values if value))
        axes.set_xticks(values, map(show, values))
        axes.minorticks_off()
    rates = {t.params["rate"]: t.metrics["effective_rate"] for t in layout.trials}
    if layout.axis == "rate" and effective and not np.allclose(list(rates), list(rates.values())):
        ticks = values[:: -(-len(values) // 4)]
        axes.set_xticks(ticks, [f"{rate:g}\n({rates[rate]:.2f})" for rate in ticks])
        axes.set_xlabel("dropout rate (effective rate)")


def _trend(axes: Axes, layout: Layout, metric: str, title: str = "", *, dots: bool = False) -> None:
    """Means and intervals. + and - mark a difference from the first value, at raw p < 0.05."""
    for index, (label, series) in enumerate(layout.series.items()):
        _means(axes, layout, series, metric, index, label)
        colour = line_style(index)["color"]
        if dots:
            points = [(t.params[layout.axis], v) for t in series for v in sample(t, metric)]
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
                axes.text(trial.params[layout.axis], 1 - 0.05 * index, sign, color=colour, **where)
    axes.margins(y=0.12)
    axes.set(ylabel=NAMES[metric.removeprefix("control_")], title=title)
    _label_axis(axes, layout)
    legend(axes)


def _scatter(axes: Axes, layout: Layout, x: str, y: str, title: str) -> None:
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
    axes.set(xlabel=NAMES[x], ylabel=NAMES[y], title=title)


def association(axes: Axes, relay: np.ndarray, classes: np.ndarray | None = None) -> None:
    """Draws a ``[class, node]`` relay matrix."""
    matrix(axes, relay, "relay information, M", aspect="auto")
    axes.set(xlabel="hidden node", ylabel="class")
    axes.locator_params(integer=True)
    if classes is not None and len(classes) <= 20:
        axes.set_yticks(range(len(classes)), map(str, classes))


def modules(trial: Record, classes: np.ndarray) -> Figure:
    """Figures 1B and 3C: one network's relay matrix and greedy removal."""
    figure, (left, right) = panels(2, size=(4.6, 3))
    association(left, trial.arrays["relay_matrix"], classes)
    left.set_title("1B  Functional association matrix")
    for index, values in enumerate(trial.arrays["relay_values"][:4]):
        curve(right, np.arange(len(values))[::-1], values, index, f"class {classes[index]}")
    right.set(xlabel="nodes that remain", ylabel="information (bits)", title="3C  Greedy removal")
    legend(right)
    return figure


def fgsm(layout: Layout, example: np.ndarray) -> Figure:
    """Figure 2: an attacked image, and the least and most robust networks' curves."""
    figure, axes = panels(4, 4, (2.5, 2.5), width_ratios=(1, 1, 1, 2))
    epsilons = layout.trials[0].arrays["fgsm_epsilons"]
    (image, signs), epsilon = example, np.sort(epsilons)[len(epsilons) // 2]
    for each, values, title in (
        (axes[0], image, "original"),
        (axes[1], (signs + 1) / 2, "perturbation\n(white up, black down)"),
        (axes[2], np.clip(image + epsilon * signs, 0, 1), f"attacked, epsilon {epsilon:.3g}"),
    ):
        matrix(each, values, cmap="gray", vmin=0, vmax=1)
        each.set(title=title, xticks=[], yticks=[])
    curves = np.concatenate([trial.arrays["fgsm_curves"] for trial in layout.trials])
    for index, (label, pick) in enumerate(
        (("least robust network", np.argmin), ("most robust", np.argmax))
    ):
        curve(axes[3], epsilons, curves[pick(curves.mean(axis=1))], index, label)
    axes[3].set(xlabel="epsilon", ylabel="accuracy under FGSM", ylim=(0, 1))
    legend(axes[3])
    return figure


def _sides(axes: Axes, layout: Layout, metric: str) -> None:
    for index, side in enumerate(("train", "test")):
        _means(axes, layout, layout.baseline, f"{side}_{metric}", index, side)


def accuracy(layout: Layout) -> Figure:
    """Figure 4: accuracy, robustness and smearing along the axis."""
    metrics = [metric for metric in ("robustness", "smearing") if layout.has(metric)]
    figure, axes = panels(1 + len(metrics))
    _sides(axes[0], layout, "accuracy")
    axes[0].set(ylabel="balanced accuracy", title="A")
    _label_axis(axes[0], layout)
    legend(axes[0])
    for each, metric, letter in zip(axes[1:], metrics, "BC", strict=False):
        _trend(each, layout, metric, letter)
    return figure


def robustness(layout: Layout) -> Figure:
    """Figure 5: robustness along the axis, with its control if there is one."""
    if not layout.has("control_robustness"):
        figure, (axes,) = panels(1, size=(4.5, 3.2))
        _trend(axes, layout, "robustness")
        return figure
    figure, (stopped, control, epochs) = panels(3)
    control.sharey(stopped)
    length = layout.trials[0].metrics["control_epochs"]
    _trend(stopped, layout, "robustness", "At the stop rule")
    _trend(control, layout, "control_robustness", f"Control: after {length:g} epochs each")
    _trend(epochs, layout, "epochs", "Training under the stop rule")
    if layout.has("epochs"):
        epochs.set_yscale("log")
        epochs.yaxis.set_major_formatter("{x:g}")
        epochs.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    return figure


def class_accuracy(layout: Layout, classes: np.ndarray) -> Figure:
    """Figure 6: the balanced accuracy of each of the first twenty classes."""
    figure, axes = panels(min(len(classes), 20), 5, (2, 1.8), sharex=True, sharey=True)
    for each, label in zip(axes, classes, strict=False):
        _sides(each, layout, f"accuracy_class_{label}")
        _label_axis(each, layout, effective=False)
        each.set(title=f"class {label}", ylabel="balanced accuracy")
        each.label_outer()
    legend(axes[0])
    return figure


def measure(layout: Layout, metric: str, pairs: list[tuple[str, str]]) -> Figure:
    """A measure along the axis, its correlations, and its control."""
    has_control = layout.has(f"control_{metric}")
    count = 1 + len(pairs) + has_control
    figure, axes = panels(count, 2 if count == 4 else 3)
    _trend(axes[0], layout, metric, "A", dots=True)
    for each, pair, letter in zip(axes[1:], pairs, "BC", strict=False):
        _scatter(each, layout, *pair, letter)
    if has_control:
        _trend(axes[-1], layout, f"control_{metric}", "Control: equal training", dots=True)
    return figure
