"""The report on one model. Each measure's section is named in its registration."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record
from bitexp.reports.detect import roc_curves
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, legend, matrix, panels
from bitexp.reports.dropout_figures import association
from bitexp.reports.headings import attack_label, values_sentence
from bitexp.reports.origins import bit_maps, misassigned_sections
from bitexp.settings.attacks import ATTACKS
from bitexp.settings.measures import MEASURES, robustness_metric

HEADLINE = (
    *("accuracy", "robustness", "pgd_robustness", "fiedler_accuracy", "probe_accuracy"),
    *("svm_auroc", "smearing", "h_c"),
)
# The metrics that each finding gives.
_FINDINGS: tuple[tuple[str, ...], ...] = (
    (
        "accuracy",
        "robustness",
        "pgd_robustness",
        "apgd_robustness",
        "ddn_median_l2",
        "cw_median_l2",
    ),
    ("fiedler_accuracy", "fiedler_chance_accuracy", "probe_accuracy"),
    ("svm_auroc", "latent_auroc", "noise_flagged"),
    ("smearing", "smearing_shuffled", "h_c"),
)
_LAYER_CURVES = {
    "test": "fiedler_accuracy",
    "training": "fiedler_train_accuracy",
    "chance": "fiedler_chance_accuracy",
    "supervised probe": "probe_accuracy",
}


def _figure(draw: Callable[[Axes, Record], None], record: Record) -> Callable[[], Figure]:
    def figure() -> Figure:
        whole, (axes,) = panels(1, size=(4.8, 3.3))
        draw(axes, record)
        return whole

    return figure


def attacks_with_curves(record: Record) -> list[str]:
    """The attacks that have an accuracy at each epsilon."""
    names = [name.removesuffix("_curve") for name in record.arrays if name.endswith("_curve")]
    return _in_order([name for name in names if robustness_metric(name) in record.metrics])


def attacks_with_distances(record: Record) -> list[str]:
    """The attacks that have no budget."""
    names = [name.removesuffix("_l2") for name in record.arrays if name.endswith("_l2")]
    return _in_order([name for name in names if f"{name}_success" in record.metrics])


def _in_order(attacks: list[str]) -> list[str]:
    return [name for name in ATTACKS if name in attacks] + sorted(set(attacks) - set(ATTACKS))


def _robustness_curves(axes: Axes, record: Record) -> None:
    levels = record.arrays["epsilons"] * 255
    for index, attack in enumerate(attacks_with_curves(record)):
        curve(axes, levels, record.arrays[f"{attack}_curve"], index, attack_label(attack))
    axes.set(xlabel="epsilon (grey levels)", ylabel="accuracy")
    legend(axes)


def robustness_section(record: Record) -> Section | None:
    """Accuracy against epsilon, and the distances of the attacks that have no budget."""
    curves, unbounded = attacks_with_curves(record), attacks_with_distances(record)
    if not curves and not unbounded:
        return None
    sentences = []
    if {"fgsm", "pgd"} <= set(curves):
        sentences.append("PGD far below FGSM points to masked gradients.")
    if unbounded:
        sentences.append("Distances are over the rightly classified images, with pixels in [0, 1].")
    table = [
        {
            "attack": attack_label(attack),
            "median L2": record.metrics.get(f"{attack}_median_l2"),
            "success": record.metrics[f"{attack}_success"],
        }
        for attack in unbounded
    ]
    draw = _figure(_robustness_curves, record) if curves else None
    return Section("robustness", "Accuracy under attack", " ".join(sentences), draw, table=table)


def layer_curves(axes: Axes, record: Record) -> None:
    """The partition's accuracy at each layer, beside chance and the probe's."""
    rows: list[Any] = record.tables["layers"]
    layers = [row["layer"] for row in rows]
    for index, (label, name) in enumerate(_LAYER_CURVES.items()):
        curve(axes, layers, [row.get(name, np.nan) for row in rows], index, label)
    axes.set(xlabel="layer", ylabel="accuracy")
    legend(axes)


def separation_section(record: Record) -> Section:
    """Fiedler accuracy against layer."""
    text = (
        "The mean over the comparisons in comparisons.csv. Where the probe is far above the "
        "partition, the bits do separate the classes and the partition failed."
    )
    return Section("fiedler", "Fiedler accuracy by layer", text, _figure(layer_curves, record))


def detection_section(record: Record) -> Section:
    """The ROC curves of the detector and its baselines."""
    text = "Read it beside the share of noise twins flagged: harmless noise is easy to detect too."
    return Section("detection", "Detection of FGSM", text, _figure(roc_curves, record))


def smearing_section(record: Record) -> Section:
    """The relay matrix."""
    text = (
        "Smearing compares only at equal image, class and node counts. Read it beside its value "
        "with shuffled labels."
    )
    draw = _figure(lambda axes, each: association(axes, each.arrays["relay_matrix"]), record)
    return Section("smearing", "Relay information", text, draw)


def _hessian_matrix(axes: Axes, record: Record) -> None:
    matrix(axes, record.arrays["hessian_correlations"], "correlation of Hessian diagonals")
    axes.set(xlabel="class", ylabel="class")
    axes.locator_params(integer=True)


def hessian_section(record: Record) -> Section:
    """The correlations that H_c is the mean of."""
    text = f"Over the weights and biases of: {record.tags['bitexp.h_c_layers']}."
    return Section("h_c", "H_c", text, _figure(_hessian_matrix, record))


def analysis_report(record: Record) -> Report:
    """A section for each measure that applied, then where its partition leads back to."""
    candidates = [
        resolve_name(kind.section)(record)
        for kind in MEASURES.values()
        if kind.section and (not kind.metrics or kind.metrics[0] in record.metrics)
    ]
    sections = [section for section in candidates if section]
    sections += misassigned_sections(record)
    if label := record.tags.get("bitexp.selected_bits"):
        text = "selected_bits.csv gives each one's channel, row and column."
        draw = partial(bit_maps, {label: record})
        sections.append(Section("selected_bits", "Where the selected bits lie", text, draw))
    for title, values in (("Metrics", record.metrics), ("Options", record.params)):
        sections.append(
            Section(title, title, table=[{"name": k, "value": v} for k, v in values.items()])
        )
    measured = [names for names in _FINDINGS if record.metrics.keys() & set(names)]
    findings = [values_sentence(record, names) for names in measured or [tuple(record.metrics)]]
    return Report(record, sections, files=dict(record.tables), findings=findings)
