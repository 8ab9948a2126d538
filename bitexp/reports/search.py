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
from bitexp.reports.origins import misassigned_sections
from bitexp.reports.tables import columns_of, varying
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
        return Report(
            sweep, [Section("winner", "Winner", f"{NOT_ENOUGH_DATA}: no trial has {objective}.")]
        )
    from optuna.visualization import matplotlib as plots

    study = _study_of(trials, objective, sweep.params["direction"])
    row = {
        "trial": winners[0].name,
        "validation": study.best_value,
        "test": winners[0].metrics.get(objective),
    }
    text = (
        f"{objective} of the best trial. The search saw only validation data, which flatters its "
        "winner; quote the test value."
    )
    # With several objectives the front takes the winner's place, and the plots are of the first.
    has_one_winner = len(objectives_of(sweep.params)) == 1
    sections = [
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
    return Report(sweep, sections + misassigned_sections(sweep))


def _study_of(trials: list[Record], objective: str, direction: str) -> optuna.Study:
    """Rebuilt from the records, so that the report needs nothing but MLflow."""
    names = [
        name
        for name in varying(trials, columns_of([t.params for t in trials]))
        if name not in _DERIVED
    ]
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
