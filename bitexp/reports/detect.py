"""The report of a detection sweep."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.analysis.detector_features import FEATURES
from bitexp.records import NOT_ENOUGH_DATA, Record, Table
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import legend, line_style, matrix, panels, plain_panel, rdm, wrapped
from bitexp.reports.origins import bit_maps
from bitexp.reports.tables import interval, label_of, split_by, varying

HEADLINE = (
    "attack_success",
    "svm_accuracy",
    "svm_auroc",
    "latent_auroc",
    "noise_flagged",
    "clean_flagged",
)
_METHODS = {name: features.title for name, features in FEATURES.items()}
_MEASURES = {
    "accuracy": "Table 2. Accuracy",
    "auroc": "Table 3. AUROC",
    "aupr": "Area under the precision-recall curve",
    "tpr_at_5": "True-positive rate at 5% false positives",
}
_CONTROL = (
    "attack_success",
    "noise_success",
    "median_l2",
    "train_pairs",
    "test_pairs",
    "clean_flagged",
    "noise_flagged",
    "latent_noise_flagged",
    "evasion_rate",
)
_MOST_DRAWN = 12


def roc_curves(axes: Axes, trial: Record) -> None:
    """The ROC curve of the detector and of each baseline."""
    for index, (method, name) in enumerate(_METHODS.items()):
        label = f"{name}, {trial.metrics[f'{method}_auroc']:.3f}"
        axes.plot(*trial.arrays[f"{method}_roc"], label=label, **line_style(index, marker=""))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    legend(axes, loc="best", title="AUROC")


def trial_figure(trial: Record) -> Figure | None:
    """The trial's ROC curves, if it had enough pairs for a detector."""
    if "svm_roc" not in trial.arrays:
        return None
    figure, axes = plain_panel()
    roc_curves(axes, trial)
    axes.set_title(wrapped(trial.name))
    return figure


def report(sweep: Record) -> Report:
    """The verdicts and the noise control, then the paper's tables and figures."""
    trials, result = sweep.children, Report(sweep)
    names = [*varying(trials, ["weights"]), "attack", "epsilon", *varying(trials, ["layer"])]
    conditions = split_by(trials, names)
    scored = {label: each for label, each in conditions.items() if "svm_roc" in each[0].arrays}
    largest = [(label, max(each, key=lambda t: t.params["k"])) for label, each in scored.items()]
    for name in HEADLINE:
        if values := [trial.metrics[name] for trial in trials if name in trial.metrics]:
            result.summary.metrics[name] = float(np.mean(values))
    control = [
        {"condition": label_of(t, [*names, "k"])} | {n: t.metrics.get(n) for n in _CONTROL}
        for t in trials
    ]
    result.sections = [
        Section(
            "verdicts",
            "Do bits beat the latent embedding?",
            "The same SVM on each, on the same images. The verdict follows the 95% paired "
            "bootstrap interval of the difference in accuracy.",
            table=[_verdict(trial, [*names, "k"]) for trial in trials],
        ),
        Section(
            "control",
            "Attacks and the noise control",
            "Noise is the attack's own perturbation with random signs. A detector that flags it "
            "detects perturbation, not attacks; --negatives clean+noise trains it to pass noise.",
            table=control,
        ),
        *(
            Section(
                m,
                title,
                "With 95% bootstrap intervals over source images.",
                table=_table(conditions, m),
            )
            for m, title in _MEASURES.items()
        ),
    ]
    result.files = {
        "table2": result.sections[2].table,
        "table3": result.sections[3].table,
        "transfer": sweep.tables["transfer"],
    }
    if drawn := dict(largest[:_MOST_DRAWN]):
        correlations = [
            {"condition": label_of(t, [*names, "k"])}
            | {n: t.metrics.get(f"rdm_{n}") for n in ("pearson", "spearman", "cka")}
            for each in scored.values()
            for t in each
        ]
        result.sections += [
            Section("roc", "ROC curves", "At the largest k.", partial(_roc_grid, drawn)),
            Section(
                "figure4_rdms",
                "Figure 4. RDMs of bits and of the latent embedding",
                "Test images, at the largest k.",
                partial(_rdm_pairs, drawn),
                correlations,
            ),
        ]
    if located := {label: t for label, t in drawn.items() if "selected_bits" in t.tables}:
        text = "At the largest k; each trial's selected_bits.csv lists them."
        draw = partial(bit_maps, located)
        result.sections.append(Section("selected_bits", "Where the selected bits lie", text, draw))
    if len({row["tested_on"] for row in sweep.tables["transfer"]}) > 1:
        text = (
            "AUROC of each detector on each attack's test images. transfer.csv has the other "
            "measures."
        )
        result.sections.append(
            Section(
                "transfer",
                "Trained on one attack, tested on another",
                text,
                partial(_transfer, sweep.tables["transfer"]),
            )
        )
    return result


def _estimate(trial: Record, name: str) -> str:
    if name not in trial.metrics:
        return NOT_ENOUGH_DATA
    return interval(*(trial.metrics[name + end] for end in ("", "_low", "_high")))


def _verdict(trial: Record, names: list[str]) -> dict[str, str]:
    return {
        "condition": label_of(trial, names),
        "accuracy, bits minus latent": _estimate(trial, "bits_minus_latent_accuracy"),
        "AUROC, bits minus latent": _estimate(trial, "bits_minus_latent_auroc"),
        "verdict": trial.tags.get("bitexp.verdict", NOT_ENOUGH_DATA)
        + " (leaking)" * ("bitexp.leaking" in trial.tags),
    }


def _table(conditions: dict[str, list[Record]], measure: str) -> Table:
    baselines = [name for name, each in FEATURES.items() if each.score and measure in each.measures]
    return [
        {"condition": label}
        | {f"{t.params['k']} bits": _estimate(t, f"svm_{measure}") for t in trials}
        | {_METHODS[method]: _estimate(trials[0], f"{method}_{measure}") for method in baselines}
        for label, trials in conditions.items()
    ]


def _roc_grid(trials: dict[str, Record]) -> Figure:
    figure, axes = panels(len(trials))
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
            f"{name} {row[name]}" for name in ("weights", "layer", "k") if name in row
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
