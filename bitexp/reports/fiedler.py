"""The report of a Fiedler sweep."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bitexp.records import Record, Table
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, matrix, panels, plain_panel, rdm, wrapped
from bitexp.reports.tables import split_by, varying

HEADLINE = ("fiedler_accuracy", "fiedler_train_accuracy", "fiedler_chance_accuracy")
_SERIES = ("weights", "comparison", "k")
# More series than this get their numbers in the tables, and their RDMs on their trials' runs.
_MOST_DRAWN = 12


def _rdm(axes: Axes, trial: Record, *, labelled: bool = True) -> None:
    names = [row["classes"] for row in trial.tables["groups"]] if labelled else []
    rdm(axes, trial.arrays["rdm"], trial.arrays["rdm_groups"], names, "Hamming distance" * labelled)


def trial_figure(trial: Record) -> Figure:
    figure, axes = plain_panel()
    _rdm(axes, trial)
    accuracy = trial.metrics["fiedler_accuracy"]
    axes.set_title(f"Layer {trial.params['layer']}, k {trial.params['k']}: accuracy {accuracy:.3f}")
    return figure


def report(sweep: Record) -> Report:
    trials, result = sweep.children, Report(sweep)
    series = split_by(trials, varying(trials, _SERIES) or ["comparison"])
    drawn = dict(list(series.items())[:_MOST_DRAWN])
    for number, each in enumerate(series.values(), 1):
        name = "accuracy_by_layer" + (f"/{number}" if len(series) > 1 else "")
        result.summary.histories[name] = [
            (t.params["layer"], t.metrics["fiedler_accuracy"]) for t in each
        ]
    last = [each[-1].metrics["fiedler_accuracy"] for each in series.values()]
    result.summary.metrics["fiedler_accuracy"] = float(np.mean(last))
    result.sections = [
        Section(
            "figure2_accuracy",
            "Figure 2. Accuracy against layer",
            "Bits are selected on the training images alone. Clusters are matched to groups by "
            "the best assignment, so chance (grey) lies above one over the number of groups.",
            partial(accuracy_curves, drawn),
        ),
        Section(
            "table1",
            "Table 1. Accuracy by layer, in percent",
            "Series are numbered as in the metric accuracy_by_layer.",
            table=_accuracy_table(series),
        ),
        Section(
            "figure3_rdms",
            "Figure 3. RDMs at the last layer",
            "Test images, ordered by group.",
            partial(_last_rdms, drawn),
        ),
        Section(
            "selected_bits",
            "Where the selected bits lie",
            "At the last layer: their places in the image, and their channels.",
            partial(_bit_maps, drawn),
        ),
        *(
            Section(
                f"figure1_rdms_{number}",
                f"Figure 1. RDMs of every layer: {label}",
                "Each panel has its own scale, from dark (alike) to light.",
                partial(_rdm_grid, each),
            )
            for number, (label, each) in enumerate(drawn.items(), 1)
            if len(each) > 1
        ),
    ]
    result.files["table1"] = result.sections[1].table
    return result


def accuracy_curves(series: dict[str, list[Record]]) -> Figure:
    figure, axes = panels(2, size=(4.8, 3.2 + 0.1 * len(series)), sharey=True)
    for each, prefix, title in zip(
        axes, ("fiedler_", "fiedler_train_"), ("Test images", "Training images"), strict=True
    ):
        for index, (label, trials) in enumerate(series.items()):
            layers = [trial.params["layer"] for trial in trials]
            curve(
                each,
                layers,
                [t.metrics[f"{prefix}accuracy"] for t in trials],
                index,
                wrapped(label, 60),
            )
            each.plot(
                layers,
                [t.metrics[f"{prefix}chance_accuracy"] for t in trials],
                "_-",
                color="0.75",
                linewidth=0.8,
                zorder=0,
            )
        each.set(xlabel="layer", title=title)
    axes[0].set_ylabel("Fiedler accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _accuracy_table(series: dict[str, list[Record]]) -> Table:
    rows = []
    for number, (label, trials) in enumerate(series.items(), 1):
        groups = {g["classes"]: f"group_{g['group']}_accuracy" for g in trials[0].tables["groups"]}
        kinds = [
            ("test", "accuracy"),
            *groups.items(),
            ("training", "train_accuracy"),
            ("chance", "chance_accuracy"),
        ]
        for index, (name, metric) in enumerate([*kinds, ("test, sign patterns", "sign_accuracy")]):
            values = {str(t.params["layer"]): t.metrics.get(f"fiedler_{metric}") for t in trials}
            cells = {
                layer: f"{100 * value:.3g}" for layer, value in values.items() if value is not None
            }
            if cells:
                rows.append(
                    {"series": "" if index else f"{number}. {label}", "images": name} | cells
                )
    return rows


def _rdm_grid(trials: list[Record]) -> Figure:
    figure, axes = panels(len(trials), 6, (1.6, 1.75))
    for each, trial in zip(axes, trials, strict=True):
        _rdm(each, trial, labelled=False)
        each.set_title(
            f"layer {trial.params['layer']}: {trial.metrics['fiedler_accuracy']:.0%}", y=1
        )
    return figure


def _last_rdms(series: dict[str, list[Record]]) -> Figure:
    figure, axes = panels(len(series), size=(3.6, 3.2))
    for each, (label, trials) in zip(axes, series.items(), strict=True):
        _rdm(each, trials[-1])
        each.set_title(wrapped(label, 40))
    return figure


def _bit_maps(series: dict[str, list[Record]]) -> Figure:
    figure, axes = panels(2 * len(series), 4, (2.7, 2.4))
    for places, channels, (label, trials) in zip(
        axes[::2], axes[1::2], series.items(), strict=True
    ):
        shape = trials[-1].arrays["layer_shape"]
        shape = shape if len(shape) == 3 else np.array([shape.prod(), 1, 1])
        chosen = np.bincount(trials[-1].arrays["selected_bits"], minlength=np.prod(shape)).reshape(
            shape
        )
        matrix(places, chosen.sum(axis=0), "selected bits", vmin=0)
        places.set(xlabel="column", ylabel="row", title=wrapped(label, 30))
        counts = chosen.sum(axis=(1, 2))
        channels.vlines(np.flatnonzero(counts), 0, counts[counts > 0], color="black", linewidth=0.8)
        title = f"{np.count_nonzero(counts)} of {len(counts)} channels"
        channels.set(
            xlabel="channel",
            ylabel="selected bits",
            title=title,
            ylim=(0, None),
            xlim=(-1, len(counts)),
        )
    return figure
