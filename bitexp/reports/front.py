"""The Pareto front of a sweep with several objectives."""

from functools import partial
from itertools import combinations

import numpy as np
from matplotlib.figure import Figure

from bitexp.analysis.pareto import pareto_front
from bitexp.records import NOT_ENOUGH_DATA, Record
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import legend, line_style, panels
from bitexp.reports.headings import heading, joined
from bitexp.settings.objectives import Objective, objectives_of


def front_of(sweep: Record) -> tuple[list[Record], list[Record]]:
    """The trials among which the front is chosen, and the front."""
    side = "test" if sweep.params["sampler"] == "grid" else "validation"
    trials = [trial for trial in sweep.children if trial.tags["bitexp.side"] == side]
    return trials, pareto_front(trials, objectives_of(sweep.params))


def add_front(report: Report) -> None:
    """Opens the report with the front and, after a search, its points' test values."""
    sweep, objectives = report.sweep, objectives_of(report.sweep.params)
    (trials, front), searched = front_of(sweep), sweep.params["sampler"] != "grid"
    tested = [t for t in sweep.children if searched and t.tags["bitexp.side"] == "test"]
    rows = []
    for chosen in front:
        final = next((trial for trial in tested if trial.params == chosen.params), None)
        row: dict = {"trial": chosen.name}
        for metric, _ in objectives:
            row[f"validation {metric}" if searched else metric] = chosen.metrics[metric]
            if final:
                row[f"test {metric}"] = final.metrics.get(metric)
        rows.append(row)
    text = f"No other trial beats these in all of: {', '.join(map(str, objectives))}. " + (
        "They were chosen on validation data, and each was then fitted anew and scored once on "
        "the test data; quote the test values."
        if searched
        else "They were chosen on the test data, which flatters them."
    )
    draw = partial(_figure, objectives, trials, front, tested)
    shown = [{" ".join(map(heading, name.split())): v for name, v in row.items()} for row in rows]
    section = Section("front", "Pareto front", text, draw, shown)
    if not front:
        section = Section("front", "Pareto front", f"{NOT_ENOUGH_DATA}: no trial has them all.")
    report.sections.insert(0, section)
    report.files["front"] = rows
    if front:
        names = joined(heading(objective.metric) for objective in objectives)
        finding = f"The Pareto front of {names} holds {len(front)} of {len(trials)} trials."
        report.findings, report.main = [finding, *report.findings], "front"


def _figure(
    objectives: list[Objective], trials: list[Record], front: list[Record], tested: list[Record]
) -> Figure:
    pairs = list(combinations([objective.metric for objective in objectives], 2))
    figure, all_axes = panels(len(pairs), size=(4.8, 3.4))
    # With a third objective, a front is a surface, and a line would mislead.
    line = "-" if len(pairs) == 1 else ""
    layers = (
        ("trials", trials, line_style(0, linestyle="", color="0.65")),
        ("front", front, line_style(1, linestyle=line)),
        ("front, on the test data", tested, line_style(2, linestyle="")),
    )
    for axes, (y, x) in zip(all_axes, pairs, strict=True):
        for label, records, style in layers:
            points = [(r.metrics[x], r.metrics[y]) for r in records if {x, y} <= set(r.metrics)]
            if points:
                axes.plot(*np.transpose(points), label=label, **style)
        axes.set(xlabel=heading(x), ylabel=heading(y))
    legend(all_axes[0])
    return figure
