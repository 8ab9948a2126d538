"""The report of a Fiedler sweep."""

from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record, Table
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, panels, plain_panel, rdm, wrapped
from bitexp.reports.headings import sentence, values_sentence
from bitexp.reports.origins import bit_maps, misassigned_sections
from bitexp.reports.tables import split_by, varying

HEADLINE = (
    "fiedler_accuracy",
    "probe_accuracy",
    "fiedler_train_accuracy",
    "fiedler_chance_accuracy",
)
_SERIES = ("weights", "comparison", "k")
# More series than this get their numbers in the tables, and their RDMs on their trials' runs.
_MOST_DRAWN = 12


def _rdm(axes: Axes, trial: Record, *, labelled: bool = True) -> None:
    names = [row["classes"] for row in trial.tables["groups"]] if labelled else []
    rdm(axes, trial.arrays["rdm"], trial.arrays["rdm_groups"], names, "Hamming distance" * labelled)


def _accuracy(trial: Record) -> str:
    accuracy = trial.metrics.get("fiedler_accuracy")
    return "too few images" if accuracy is None else f"{accuracy:.0%}"


def trial_figure(trial: Record) -> Figure:
    """The RDM of the trial's test images."""
    figure, axes = plain_panel()
    _rdm(axes, trial)
    axes.set_title(f"Layer {trial.params['layer']}, k {trial.params['k']}: {_accuracy(trial)}")
    return figure


def finding(trial: Record) -> str:
    """The trial's accuracy beside chance."""
    if "fiedler_accuracy" not in trial.metrics:
        return values_sentence(trial, ())
    return (
        f"At layer {trial.params['layer']}, the partition puts {_accuracy(trial)} of test images "
        f"in their own group; chance is {trial.metrics['fiedler_chance_accuracy']:.0%}."
    )


def _by_layer(trials: list[Record], metric: str) -> dict[int, float]:
    """The mean over the series at each layer, in order."""
    values = defaultdict(list)
    for trial in trials:
        if metric in trial.metrics:
            values[trial.params["layer"]].append(trial.metrics[metric])
    return {layer: float(np.mean(values[layer])) for layer in sorted(values)}


def _findings(trials: list[Record], series: int) -> list[str]:
    accuracy, probe = (_by_layer(trials, name) for name in ("fiedler_accuracy", "probe_accuracy"))
    if not accuracy:
        return [finding(trials[0])]
    first, last, best = min(accuracy), max(accuracy), max(accuracy, key=accuracy.__getitem__)
    text = f"is {accuracy[last]:.0%} at layer {last}"
    if first != last:
        text = f"goes from {accuracy[first]:.0%} at layer {first} to {text.removeprefix('is ')}"
    chance = _by_layer(trials, "fiedler_chance_accuracy")[last]
    what = f"mean accuracy of {series} partitions" if series > 1 else "the partition's accuracy"
    found = [sentence(f"{what} {text}; chance is {chance:.0%}")]
    if accuracy[best] > accuracy[last]:
        found.append(f"It is highest at layer {best}, with {accuracy[best]:.0%}.")
    if last in probe:
        found.append(f"A probe that is given the labels reaches {probe[last]:.0%} at layer {last}.")
    return found


def report(sweep: Record) -> Report:
    """Accuracy by layer, the misassigned pictures, and the paper's RDMs."""
    trials, result = sweep.children, Report(sweep)
    series = split_by(trials, varying(trials, _SERIES) or ["comparison"])
    drawn = dict(list(series.items())[:_MOST_DRAWN])
    result.findings, result.main = _findings(trials, len(series)), "figure2_accuracy"
    for name, metric in (("accuracy", "fiedler_accuracy"), ("probe_accuracy", "probe_accuracy")):
        result.summary.histories[f"{name}_by_layer"] = list(_by_layer(trials, metric).items())
    for name in ("fiedler_accuracy", "probe_accuracy"):
        if last := [each[-1].metrics[name] for each in series.values() if name in each[-1].metrics]:
            result.summary.metrics[name] = float(np.mean(last))
    result.sections = [
        Section(
            "figure2_accuracy",
            "Accuracy against layer (the paper's figure 2)",
            "Bits are selected on the training images alone. Clusters are matched to groups by "
            "the best assignment, so chance (grey) lies above one over the number of groups. "
            "Where the probe is far above the partition, the bits do separate the groups and the "
            "partition failed.",
            partial(_accuracy_curves, drawn),
        ),
        Section(
            "table1",
            "Accuracy by layer, in percent (the paper's table 1)",
            table=_accuracy_table(series),
            labels=2,
        ),
        *misassigned_sections(sweep),
        Section(
            "figure3_rdms",
            "Distances between images at the last layer (the paper's figure 3)",
            "Test images, ordered by group.",
            partial(_last_rdms, drawn),
        ),
        Section(
            "selected_bits",
            "Where the selected bits lie",
            "At the last layer: their places in the image, and their channels.",
            partial(bit_maps, {label: each[-1] for label, each in drawn.items()}),
        ),
        *(
            Section(
                f"figure1_rdms_{number}",
                f"Distances at every layer (the paper's figure 1): {wrapped(label, 60)}",
                "Each panel has its own scale, from dark (alike) to light.",
                partial(_rdm_grid, each),
            )
            for number, (label, each) in enumerate(drawn.items(), 1)
            if len(each) > 1
        ),
    ]
    result.files["table1"] = result.sections[1].table
    return result


def _accuracy_curves(series: dict[str, list[Record]]) -> Figure:
    shown = {
        "Partition of test images": ("fiedler_accuracy", "fiedler_chance_accuracy"),
        "Partition of training images": ("fiedler_train_accuracy", "fiedler_train_chance_accuracy"),
        "Supervised probe on test images": ("probe_accuracy", ""),
    }
    figure, axes = panels(3, size=(3.5, 3.2 + 0.1 * len(series)), sharey=True)
    for each, (title, names) in zip(axes, shown.items(), strict=True):
        for index, (label, trials) in enumerate(series.items()):
            layers = [trial.params["layer"] for trial in trials]
            accuracy, chance = ([t.metrics.get(name, np.nan) for t in trials] for name in names)
            curve(each, layers, accuracy, index, wrapped(label, 60))
            each.plot(layers, chance, "_-", color="0.75", linewidth=0.8, zorder=0)
        each.set(xlabel="layer", title=title)
    axes[0].set_ylabel("accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _accuracy_table(series: dict[str, list[Record]]) -> Table:
    rows: Table = []
    for number, (label, trials) in enumerate(series.items(), 1):
        groups = {
            g["classes"]: f"fiedler_group_{g['group']}_accuracy" for g in trials[0].tables["groups"]
        }
        kinds = [
            ("test", "fiedler_accuracy"),
            *groups.items(),
            ("training", "fiedler_train_accuracy"),
            ("chance", "fiedler_chance_accuracy"),
            ("test, sign patterns", "fiedler_sign_accuracy"),
            ("test, supervised probe", "probe_accuracy"),
        ]
        first = len(rows)
        for name, metric in kinds:
            values = {str(t.params["layer"]): t.metrics.get(metric) for t in trials}
            cells = {
                layer: f"{100 * value:.3g}" for layer, value in values.items() if value is not None
            }
            if cells:
                rows.append(
                    {"series": "" if len(rows) > first else f"{number}. {label}", "images": name}
                    | cells
                )
    return rows


def _rdm_grid(trials: list[Record]) -> Figure:
    figure, axes = panels(len(trials), 6, (1.6, 1.75))
    for each, trial in zip(axes, trials, strict=True):
        _rdm(each, trial, labelled=False)
        each.set_title(f"layer {trial.params['layer']}: {_accuracy(trial)}", y=1)
    return figure


def _last_rdms(series: dict[str, list[Record]]) -> Figure:
    figure, axes = panels(len(series), size=(3.6, 3.2))
    for each, (label, trials) in zip(axes, series.items(), strict=True):
        _rdm(each, trials[-1])
        each.set_title(wrapped(label, 40))
    return figure
