"""The dropout paper's figures, and the control's."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record
from bitexp.reports.drawing import curve, legend, matrix, panels
from bitexp.reports.networks import Layout
from bitexp.reports.replicate_figures import label_axis, means, scatter, trend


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
    left.set_title("Functional association matrix")
    for index, values in enumerate(trial.arrays["relay_values"][:4]):
        curve(right, np.arange(len(values))[::-1], values, index, f"class {classes[index]}")
    right.set(xlabel="nodes that remain", ylabel="information (bits)", title="Greedy removal")
    legend(right)
    return figure


def fgsm(layout: Layout, example: np.ndarray) -> Figure:
    """Figure 2: an attacked image, and the least and most robust networks' curves."""
    figure, axes = panels(4, 4, (2.5, 2.5), width_ratios=(1, 1, 1, 2))
    trials = [trial for trial in layout.trials if "fgsm_curves" in trial.arrays]
    epsilons = trials[0].arrays["fgsm_epsilons"]
    (image, signs), epsilon = example, np.sort(epsilons)[len(epsilons) // 2]
    for each, values, title in (
        (axes[0], image, "original"),
        (axes[1], (signs + 1) / 2, "perturbation\n(white up, black down)"),
        (axes[2], np.clip(image + epsilon * signs, 0, 1), f"attacked, epsilon {epsilon:.3g}"),
    ):
        matrix(each, values, cmap="gray", vmin=0, vmax=1)
        each.set(title=title, xticks=[], yticks=[])
    curves = np.concatenate([trial.arrays["fgsm_curves"] for trial in trials])
    for index, (label, pick) in enumerate(
        (("least robust network", np.argmin), ("most robust", np.argmax))
    ):
        curve(axes[3], epsilons, curves[pick(curves.mean(axis=1))], index, label)
    axes[3].set(xlabel="epsilon", ylabel="accuracy under FGSM", ylim=(0, 1))
    legend(axes[3])
    return figure


def _sides(axes: Axes, layout: Layout, metric: str) -> None:
    for index, side in enumerate(("train", "test")):
        means(axes, layout, layout.baseline, f"{side}_{metric}", index, side)


def accuracy(layout: Layout) -> Figure:
    """Figure 4: accuracy, robustness and smearing along the axis."""
    metrics = [metric for metric in ("robustness", "smearing") if layout.has(metric)]
    figure, axes = panels(1 + len(metrics))
    _sides(axes[0], layout, "accuracy")
    axes[0].set(ylabel="balanced accuracy", title="A")
    label_axis(axes[0], layout)
    legend(axes[0])
    for each, metric, letter in zip(axes[1:], metrics, "BC", strict=False):
        trend(each, layout, metric, letter)
    return figure


def robustness(layout: Layout) -> Figure:
    """Figure 5: robustness along the axis, with its control if there is one."""
    if not layout.has("control_robustness"):
        figure, (axes,) = panels(1, size=(4.5, 3.2))
        trend(axes, layout, "robustness")
        return figure
    figure, (stopped, control, epochs) = panels(3)
    control.sharey(stopped)
    length = max(trial.metrics.get("control_epochs", 0) for trial in layout.trials)
    trend(stopped, layout, "robustness", "At the stop rule")
    trend(control, layout, "control_robustness", f"Control: after {length:g} epochs each")
    trend(epochs, layout, "epochs", "Training under the stop rule")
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
        label_axis(each, layout, effective=False)
        each.set(title=f"class {label}", ylabel="balanced accuracy")
        each.label_outer()
    legend(axes[0])
    return figure


def measure(layout: Layout, metric: str, pairs: list[tuple[str, str]]) -> Figure:
    """A measure along the axis, its correlations, and its control."""
    has_control = layout.has(f"control_{metric}")
    count = 1 + len(pairs) + has_control
    figure, axes = panels(count, 2 if count == 4 else 3)
    trend(axes[0], layout, metric, "A", dots=True)
    for each, pair, letter in zip(axes[1:], pairs, "BC", strict=False):
        scatter(each, layout, *pair, letter)
    if has_control:
        trend(axes[-1], layout, f"control_{metric}", "Control: equal training", dots=True)
    return figure
