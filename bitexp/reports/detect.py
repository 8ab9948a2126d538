"""The report of a detection sweep."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.detection.methods import BASELINES
from bitexp.records import Record, Table
from bitexp.reports import detect_tables as tables
from bitexp.reports.detect_findings import finding, findings
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import legend, line_style, matrix, panels, plain_panel, rdm, wrapped
from bitexp.reports.origins import bit_maps
from bitexp.reports.tables import label_of, split_by, varying

__all__ = ["HEADLINE", "finding", "report", "roc_curves", "trial_figure"]

HEADLINE = (
    *("attack_success", "svm_caught", "adaptive_evasion_rate", "svm_accuracy", "svm_auroc"),
    *("latent_auroc", "noise_flagged", "clean_flagged"),
)
_MEASURES = {
    "accuracy": ("table2", "Accuracy (the paper's table 2)"),
    "auroc": ("table3", "AUROC (the paper's table 3)"),
    "aupr": ("", "Area under the precision-recall curve"),
    "tpr_at_5": ("", "True-positive rate at 5% false positives"),
}
_CONTROL = (
    *("attack_success", "noise_success", "median_l2", "train_pairs", "test_pairs"),
    *("latent_noise_flagged", "evasion_rate"),
)
_MOST_DRAWN, _MOST_ROWS = 12, 30


def roc_curves(axes: Axes, trial: Record) -> None:
    """The ROC curve of the detector and of each baseline."""
    for index, (method, name) in enumerate(tables.TITLES.items()):
        if f"{method}_roc" in trial.arrays:
            label = f"{name}, {trial.metrics[f'{method}_auroc']:.3f}"
            axes.plot(*trial.arrays[f"{method}_roc"], label=label, **line_style(index, marker=""))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    legend(axes, loc="lower right", title="AUROC", fontsize=7)


def trial_figure(trial: Record) -> Figure | None:
    """The trial's ROC curves, if it had enough pairs for a detector."""
    if "latent_roc" not in trial.arrays:
        return None
    figure, axes = plain_panel()
    roc_curves(axes, trial)
    axes.set_title(wrapped(trial.name))
    return figure


def report(sweep: Record) -> Report:
    """What each detector catches and flags, its verdicts, then the paper's tables and figures."""
    trials, result = sweep.children, Report(sweep)
    names = [*varying(trials, ["weights"]), "attack", "epsilon"]
    layered = [*names, *varying([trial for trial in trials if "layer" in trial.params], ["layer"])]
    labelled = {label_of(t, [*varying(trials, ["features"]), *layered, "k"]): t for t in trials}
    for name in HEADLINE:
        if values := [trial.metrics[name] for trial in trials if name in trial.metrics]:
            result.summary.metrics[name] = float(np.mean(values))
    result.findings, result.main = findings(trials), "overview"
    result.sections = _results(labelled)
    for measure, (file, title) in _MEASURES.items():
        table = tables.by_condition(split_by(trials, layered), measure)
        text = "With 95% bootstrap intervals over source images."
        result.sections.append(Section(measure, title, text, table=table))
        result.files |= {file: table} if file else {}
    result.files["transfer"] = sweep.tables["transfer"]
    series = split_by(trials, [*varying(trials, ["features"]), *layered])
    largest = {
        label: max(each, key=lambda trial: trial.params.get("k", 0))
        for label, each in series.items()
        if "latent_roc" in each[0].arrays
    }
    result.sections += _figures(dict(list(largest.items())[:_MOST_DRAWN]), labelled)
    if len({row["tested_on"] for row in sweep.tables["transfer"]}) > 1:
        text = "AUROC of each detector on each attack's test images. transfer.csv has more."
        draw = partial(_transfer, sweep.tables["transfer"])
        title = "Trained on one attack, tested on another"
        result.sections.append(Section("transfer", title, text, draw))
    return result


def _results(labelled: dict[str, Record]) -> list[Section]:
    adaptive = (
        "An attack that knows the detector evades when it fools the model and is not flagged. "
        "It has the trial's largest epsilon."
        if any("adaptive_images" in trial.metrics for trial in labelled.values())
        else "No attack here knows the detector; expect one that does (--adaptive) to beat it."
    )
    fitted = {label: trial for label, trial in labelled.items() if "svm_auroc" in trial.metrics}
    sections = [
        Section(
            "overview",
            "Each detector beside its baselines and its control",
            "A noise twin is an attack's own perturbation with random signs. A detector that flags "
            "those detects perturbation, not attacks.",
            partial(_overview, dict(list(fitted.items())[:_MOST_ROWS])) if fitted else None,
        ),
        Section(
            "flagged",
            "What each detector flags",
            f"Shares of the test images at its threshold, with 95% intervals. {adaptive}",
            table=tables.flagged(labelled),
        ),
    ]
    for number, (label, trial) in enumerate(labelled.items(), 1):
        if trial.params["attack"] == "all" and "flagged" in trial.tables:
            title, text = f"Attack by attack: {label}", "The share that each method flags."
            sections.append(
                Section(f"by_attack_{number}", title, text, table=tables.by_attack(trial))
            )
    control = [
        {"condition": label} | {name: trial.metrics.get(name) for name in _CONTROL}
        for label, trial in labelled.items()
    ]
    return [
        *sections,
        Section(
            "verdicts",
            "Do bits beat the baselines?",
            "Each on the same images. A verdict follows the 95% paired bootstrap interval of the "
            "difference in AUROC.",
            table=tables.verdicts(labelled),
        ),
        Section("control", "The attacks", table=control),
    ]


def _figures(drawn: dict[str, Record], labelled: dict[str, Record]) -> list[Section]:
    if not drawn:
        return []
    sections = [Section("roc", "ROC curves", "At the largest k.", partial(_roc_grid, drawn))]
    if with_rdms := {label: t for label, t in drawn.items() if "rdm_bits" in t.arrays}:
        correlations = [
            {"condition": label}
            | {name: trial.metrics.get(f"rdm_{name}") for name in ("pearson", "spearman", "cka")}
            for label, trial in labelled.items()
            if "rdm_bits" in trial.arrays
        ]
        title = "Distances by bits and by the embedding (the paper's figure 4)"
        text, draw = "Test images, at the largest k.", partial(_rdm_pairs, with_rdms)
        sections.append(Section("figure4_rdms", title, text, draw, correlations))
    if located := {label: t for label, t in drawn.items() if "selected_bits" in t.tables}:
        text = "At the largest k; each trial's selected_bits.csv lists them."
        draw = partial(bit_maps, located)
        sections.append(Section("selected_bits", "Where the selected bits lie", text, draw))
    return sections


def _overview(trials: dict[str, Record]) -> Figure:
    """A row for each trial: its AUROC among the baselines', and what it flags."""
    others = [
        name for name, method in BASELINES.items() if name != "latent" and not method.is_ablation
    ]
    marks = (
        {
            "bits": ["svm_auroc"],
            "embedding": ["latent_auroc"],
            "best other": [f"{name}_auroc" for name in others],
        },
        {"attacks": ["svm_caught"], "noise twins": ["noise_flagged"], "clean": ["clean_flagged"]},
    )
    figure, axes = panels(2, size=(3.6, 1.3 + 0.35 * len(trials)), sharey=True)
    for each, series, label in zip(axes, marks, ("AUROC", "share flagged"), strict=True):
        for index, (name, metrics) in enumerate(series.items()):
            values = [
                max((t.metrics[m] for m in metrics if m in t.metrics), default=np.nan)
                for t in trials.values()
            ]
            style = line_style(index, linestyle="", markersize=6)
            each.plot(values, np.arange(len(trials)) + 0.15 * (index - 1), label=name, **style)
        each.set(xlabel=label, ylim=(len(trials) - 0.5, -0.5))
        each.grid(axis="y", color="0.9")
        where = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
        legend(each, columnspacing=0.6, handletextpad=0, **where)
    axes[0].set_yticks(range(len(trials)), [wrapped(label, 24) for label in trials])
    axes[1].set_xlim(-0.03, 1.03)
    return figure


def _roc_grid(trials: dict[str, Record]) -> Figure:
    figure, axes = panels(len(trials), size=(3.6, 3.2))
    for each, (label, trial) in zip(axes, trials.items(), strict=True):
        roc_curves(each, trial)
        each.set_title(wrapped(label, 40))
    return figure


def _rdm_pairs(trials: dict[str, Record]) -> Figure:
    figure, axes = panels(2 * len(trials), 4, (2.8, 2.5))
    for bits, latent, (label, trial) in zip(axes[::2], axes[1::2], trials.items(), strict=True):
        kinds, names = trial.arrays["rdm_kinds"], ("clean", "attacked")
        rdm(bits, trial.arrays["rdm_bits"], kinds, names, "Hamming distance")
        rdm(latent, trial.arrays["rdm_latent"], kinds, names, "cosine distance")
        bits.set_title(f"{wrapped(label, 30)}\n{trial.params['k']} bits")
        latent.set_title(f"latent\nPearson {trial.metrics.get('rdm_pearson', np.nan):.2f}")
    return figure


def _transfer(rows: Table) -> Figure:
    matrices: dict[str, dict[tuple[str, str], float]] = {}
    for row in rows:
        title = ", ".join(
            f"{name} {row[name]}" for name in ("weights", "features", "layer", "k") if name in row
        )
        matrices.setdefault(title, {})[row["trained_on"], row["tested_on"]] = row["auroc"]
    side = 2.2 + 0.35 * len({row["tested_on"] for row in rows})
    figure, axes = panels(min(len(matrices), _MOST_DRAWN), 2, (side + 0.6, side))
    for each, (title, cells) in zip(axes, matrices.items(), strict=False):
        names = list(dict.fromkeys(trained for trained, _ in cells))
        values = np.array([[cells[trained, tested] for tested in names] for trained in names])
        matrix(each, values, "AUROC", vmin=0.5, vmax=1)
        for (row, column), value in np.ndenumerate(values):
            colour = "black" if value > 0.78 else "white"
            each.text(
                column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=8
            )
        each.set_xticks(range(len(names)), names, rotation=45, ha="right")
        each.set_yticks(range(len(names)), names)
        each.set(xlabel="tested on", ylabel="trained on", title=wrapped(title))
    return figure
