"""The report on a user's own model."""

from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record
from bitexp.reports.detect import roc_curves
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, legend, matrix, panels
from bitexp.reports.dropout_figures import association


def _robustness(axes: Axes, record: Record) -> None:
    for index, attack in enumerate(("fgsm", "pgd")):
        curve(
            axes,
            record.arrays["epsilons"] * 255,
            record.arrays[f"{attack}_curve"],
            index,
            attack.upper(),
        )
    axes.set(xlabel="epsilon (grey levels)", ylabel="accuracy")
    legend(axes)


def _fiedler(axes: Axes, record: Record) -> None:
    rows = record.tables["layers"]
    for index, (label, kind) in enumerate(
        (("test", ""), ("training", "train_"), ("chance", "chance_"))
    ):
        curve(
            axes,
            [row["layer"] for row in rows],
            [row[f"fiedler_{kind}accuracy"] for row in rows],
            index,
            label,
        )
    axes.set(xlabel="layer", ylabel="Fiedler accuracy")
    legend(axes)


def _relay(axes: Axes, record: Record) -> None:
    association(axes, record.arrays["relay_matrix"])


def _hessian(axes: Axes, record: Record) -> None:
    matrix(axes, record.arrays["hessian_correlations"], "correlation of Hessian diagonals")
    axes.set(xlabel="class", ylabel="class")
    axes.locator_params(integer=True)


def _figure(draw: Callable[[Axes, Record], None], record: Record) -> Figure:
    figure, (axes,) = panels(1, size=(4.8, 3.3))
    draw(axes, record)
    return figure


def analysis_report(record: Record) -> Report:
    covered = record.tags.get("bitexp.h_c_layers")
    parts = (
        (
            "robustness",
            "robustness",
            _robustness,
            "Accuracy under attack",
            "PGD far below FGSM points to masked gradients.",
        ),
        (
            "fiedler",
            "fiedler_accuracy",
            _fiedler,
            "Fiedler accuracy by layer",
            "The mean over the comparisons in comparisons.csv.",
        ),
        (
            "detection",
            "svm_auroc",
            roc_curves,
            "Detection of FGSM",
            "Read it beside noise_flagged: harmless noise is easy to detect too.",
        ),
        (
            "smearing",
            "smearing",
            _relay,
            "Relay information",
            "Smearing compares only at equal image, class and node counts; smearing_shuffled is "
            "what meaningless labels give.",
        ),
        ("h_c", "h_c", _hessian, "H_c", f"Over the weights and biases of: {covered}."),
    )
    sections = [
        Section(name, title, text, partial(_figure, draw, record))
        for name, metric, draw, title, text in parts
        if metric in record.metrics
    ]
    for title, values in (("Metrics", record.metrics), ("Options", record.params)):
        sections.append(
            Section(title, title, table=[{"name": k, "value": v} for k, v in values.items()])
        )
    return Report(record, sections, files=record.tables)
