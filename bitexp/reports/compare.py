"""The report of a comparison of models."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bitexp.records import Record, SimilarityRow, Table
from bitexp.reports.analysis import (
    HEADLINE,
    attacks_with_curves,
    attacks_with_distances,
    layer_curves,
)
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, matrix, panels, plain_panel, wrapped
from bitexp.reports.headings import attack_label, heading, sentence, values_sentence
from bitexp.reports.origins import bit_maps, misassigned_sections
from bitexp.reports.tables import cell
from bitexp.settings.measures import robustness_metric

__all__ = ["HEADLINE", "finding", "report", "trial_figure"]

_MOST_HEAT_MAPS = 21


def trial_figure(trial: Record) -> Figure | None:
    """The model's separation by layer."""
    if "layers" not in trial.tables:
        return None
    figure, axes = plain_panel()
    layer_curves(axes, trial)
    axes.set_title(wrapped(trial.name))
    return figure


def report(sweep: Record) -> Report:
    """The models' measures side by side, their curves, and the CKA of each pair."""
    trials, result = sweep.children, Report(sweep)
    result.sections.append(
        Section(
            "models",
            "The models side by side",
            "Robustness is the mean accuracy over the epsilons. Fiedler and probe accuracy are at "
            "the last layer. An empty cell is a measure that was skipped, as the notes say.",
            table=_side_by_side(trials),
        )
    )
    if separated := [trial for trial in trials if "fiedler_accuracy" in trial.metrics]:
        text = (
            "Depth runs from each model's first layer to its last. Where the probe is far above "
            "the partition, the bits do separate the classes and the partition failed."
        )
        draw = partial(_separation, separated)
        result.sections.append(Section("separation", "Separation by layer", text, draw))
    if similarities := sweep.tables.get("cka"):
        text = (
            f"Linear CKA ({sweep.params['cka']}) of the layers' bits on "
            f"{sweep.metrics['cka_images']:g} test images. 1 means that two layers arrange the "
            "images alike. cka.csv has the values."
        )
        draw = partial(_heat_maps, similarities)
        result.sections.append(Section("cka", "Layer-by-layer similarity", text, draw))
        result.files["cka"] = similarities
    if attacked := [trial for trial in trials if attacks_with_curves(trial)]:
        draw = partial(_robustness, attacked)
        result.sections.append(Section("robustness", "Accuracy under attack", "", draw))
    for number, trial in enumerate(trials, 1):
        result.sections += misassigned_sections(trial, f"model_{number}_", trial.name)
    if separated:
        text = "At each model's last layer; each trial's selected_bits.csv lists them."
        draw = partial(bit_maps, {trial.name: trial for trial in separated})
        result.sections.append(Section("selected_bits", "Where the selected bits lie", text, draw))
    result.findings = _findings(trials, sweep.params.get("objective", ""))
    result.main = next((section.name for section in result.sections if section.draw), "models")
    result.files["layers"] = [
        {"model": trial.name, **row} for trial in trials for row in trial.tables.get("layers", [])
    ]
    return result


def _side_by_side(trials: list[Record]) -> Table:
    names = _measured(trials)
    return [{"model": t.name} | {name: t.metrics.get(name) for name in names} for t in trials]


def _measured(trials: list[Record]) -> list[str]:
    """The main metrics that any model has. The attacks' stand after accuracy."""
    names = ["accuracy"]
    for trial in trials:
        names += map(robustness_metric, attacks_with_curves(trial))
        for attack in attacks_with_distances(trial):
            names += [f"{attack}_median_l2", f"{attack}_success"]
    return [n for n in dict.fromkeys([*names, *HEADLINE]) if any(n in t.metrics for t in trials)]


def finding(trial: Record) -> str:
    """The model's main measures."""
    return values_sentence(trial, _measured([trial]))


def _findings(trials: list[Record], objective: str) -> list[str]:
    """Each measure's range over the models, the objective's first."""
    found = []
    for name in sorted(_measured(trials), key=lambda name: name != objective):
        ranked = sorted((t.metrics[name], t.name) for t in trials if name in t.metrics)
        if ranked[0][0] < ranked[-1][0]:
            low, high = (f"{cell(value)} ({model})" for value, model in (ranked[0], ranked[-1]))
            found.append(sentence(f"{heading(name)} runs from {low} to {high}"))
    return found or [finding(trials[0])]


def _curve_panels(
    trials: list[Record], titles: tuple[str, ...], points: Any, **labels: str
) -> Figure:
    """A curve for each model in each panel. ``points`` takes a trial and the panel's number."""
    figure, axes = panels(len(titles), size=(4.8, 3.2 + 0.1 * len(trials)), sharey=True)
    for panel, (each, title) in enumerate(zip(axes, titles, strict=True)):
        for index, trial in enumerate(trials):
            x, y = points(trial, panel)
            curve(each, x, y, index, wrapped(trial.name, 60))
        each.set(xlabel=labels["x"], title=title, ylim=(-0.02, 1.02))
    axes[0].set_ylabel("accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _separation(trials: list[Record]) -> Figure:
    def points(trial: Record, panel: int) -> tuple[np.ndarray, list[float]]:
        rows: list[Any] = trial.tables["layers"]
        name = ("fiedler_accuracy", "probe_accuracy")[panel]
        return np.linspace(1, 0, len(rows))[::-1], [row.get(name, np.nan) for row in rows]

    return _curve_panels(
        trials, ("Fiedler partition", "Supervised probe"), points, x="relative depth"
    )


def _robustness(trials: list[Record]) -> Figure:
    attacks = attacks_with_curves(trials[0])

    def points(trial: Record, panel: int) -> tuple[np.ndarray, np.ndarray]:
        return trial.arrays["epsilons"] * 255, trial.arrays[f"{attacks[panel]}_curve"]

    titles = tuple(map(attack_label, attacks))
    return _curve_panels(trials, titles, points, x="epsilon (grey levels)")


def _heat_maps(rows: list[SimilarityRow]) -> Figure:
    pairs = defaultdict(list)
    for row in rows:
        pairs[row["model_a"], row["model_b"]].append(row)
    least = min((row["cka"] for row in rows if row["cka"] is not None), default=0)
    figure, axes = panels(min(len(pairs), _MOST_HEAT_MAPS), 3, (3.7, 3.2))
    for each, ((first, second), cells) in zip(axes, pairs.items(), strict=False):
        down, across = (list(dict.fromkeys(c[k] for c in cells)) for k in ("layer_a", "layer_b"))  # type: ignore[literal-required]
        values = np.array([row["cka"] for row in cells], float).reshape(len(down), len(across))
        # One scale for all pairs, so that their colours compare.
        matrix(each, values, "CKA", vmin=min(least, 0.99), vmax=1, origin="lower", aspect="auto")
        for axis, layers in ((each.yaxis, down), (each.xaxis, across)):
            step = -(-len(layers) // 8)
            axis.set_ticks(range(0, len(layers), step), map(str, layers[::step]))
        each.set(
            ylabel=f"layer of\n{wrapped(first, 36)}", xlabel=f"layer of\n{wrapped(second, 36)}"
        )
    return figure
