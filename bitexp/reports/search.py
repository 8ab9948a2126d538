"""The report of a search: its winner, and Optuna's own plots."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import optuna
from matplotlib.figure import Figure
from optuna.distributions import CategoricalDistribution, FloatDistribution

from bitexp.records import NOT_ENOUGH_DATA, Record
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import WIDE_RANGE, legend, line_style, panels, wrapped
from bitexp.reports.headings import heading, sentence
from bitexp.reports.origins import misassigned_sections
from bitexp.reports.tables import cell, columns_of, varying
from bitexp.settings.objectives import objectives_of

_DERIVED = ("layer_name",)


def search_report(sweep: Record) -> Report:
    """The winner on validation and test data, and how the search found it."""
    objective = sweep.params["objective"]
    trials = [
        t
        for t in sweep.children
        if t.tags["bitexp.side"] == "validation" and objective in t.metrics
    ]
    winners = [t for t in sweep.children if t.tags["bitexp.side"] == "test"]
    if not winners:
        reason = f"{NOT_ENOUGH_DATA}: no trial has {heading(objective)}"
        return Report(sweep, findings=[sentence(reason)])
    from optuna.visualization import matplotlib as plots

    study = _study_of(trials, objective, sweep.params["direction"])
    row = {
        "trial": winners[0].name,
        "validation": study.best_value,
        "test": winners[0].metrics.get(objective),
    }
    text = "The search saw only validation data, which flatters its winner; quote the test value."
    # With several objectives the front takes the winner's place, and the plots are of the first.
    has_one_winner = len(objectives_of(sweep.params)) == 1
    curves = partial(
        _objective_curves, trials, _searched(trials), objective, study.best_trial.number
    )
    sections = [
        Section("objective", "The objective against what was searched", "", curves),
        *([Section("winner", "Winner", text, table=[row])] if has_one_winner else []),
        Section(
            "history",
            "Optimisation history",
            draw=partial(_plot, plots.plot_optimization_history, study, objective),
        ),
    ]
    if study.best_params and len({trial.value for trial in study.trials}) > 1:
        draw = partial(_plot, plots.plot_param_importances, study, objective)
        sections.append(Section("importance", "Parameter importance", draw=draw))
    else:
        sections.append(
            Section(
                "importance",
                "Parameter importance",
                f"{NOT_ENOUGH_DATA}: the trials do not differ.",
            )
        )
    on_test = "is absent" if row["test"] is None else f"is {cell(row['test'])}"
    findings = [
        f"The winner's {heading(objective)} {on_test} on test data: {row['trial']}.",
        f"It had {cell(row['validation'])} on validation data, the best of {len(trials)} trials.",
    ]
    by_trial = [(number, trial.metrics[objective]) for number, trial in enumerate(trials, 1)]
    return Report(
        sweep,
        sections + misassigned_sections(sweep),
        Record(histories={"objective_by_trial": by_trial}),
        findings=findings,
        main="objective",
    )


def _searched(trials: list[Record]) -> list[str]:
    names = columns_of([trial.params for trial in trials])
    return [name for name in varying(trials, names) if name not in _DERIVED]


def _objective_curves(trials: list[Record], names: list[str], objective: str, best: int) -> Figure:
    """A panel for each searched setting. Alone, a number's trials are joined by a line."""
    names = names or list(trials[0].params)[:1]
    figure, all_axes = panels(len(names), sharey=True)
    for axes, name in zip(all_axes, names, strict=True):
        points = sorted((t.params[name], t.metrics[objective]) for t in trials if name in t.params)
        places, values = zip(*points, strict=True)
        is_text = isinstance(places[0], str)
        line = "-" if len(names) == 1 and not is_text else ""
        axes.plot(places, values, label="trials", **line_style(0, linestyle=line))
        if name in trials[best].params:
            winner = trials[best].params[name], trials[best].metrics[objective]
            axes.plot(*winner, label="winner", **line_style(1, linestyle="", markersize=7))
        if is_text:
            texts = list(dict.fromkeys(places))
            axes.set_xticks(range(len(texts)), [wrapped(text, 14) for text in texts])
        elif places[0] > 0 and places[-1] > WIDE_RANGE * places[0]:
            axes.set_xscale("log")
        axes.set_xlabel(heading(name))
    all_axes[0].set_ylabel(f"{heading(objective)}, validation")
    legend(all_axes[0])
    return figure


def _study_of(trials: list[Record], objective: str, direction: str) -> optuna.Study:
    """Rebuilt from the records, so that the report needs nothing but MLflow."""
    names = _searched(trials)
    space: dict[str, Any] = {}
    for name in names:
        values = sorted({trial.params[name] for trial in trials if name in trial.params})
        is_text = isinstance(values[0], str)
        space[name] = (
            CategoricalDistribution(values) if is_text else FloatDistribution(values[0], values[-1])
        )
    study = optuna.create_study(direction="maximize" if direction == "max" else "minimize")
    for trial in trials:
        params = {name: trial.params[name] for name in names if name in trial.params}
        own = {name: space[name] for name in params}
        study.add_trial(
            optuna.create_trial(params=params, distributions=own, value=trial.metrics[objective])
        )
    return study


def _plot(plot: Callable[..., Any], study: optuna.Study, objective: str) -> Figure:
    from matplotlib import pyplot, rc_context

    with rc_context(), warnings.catch_warnings(action="ignore"):
        figure = plot(study, target_name=objective).figure
    pyplot.close(figure)
    figure.set_layout_engine("constrained")
    return figure
