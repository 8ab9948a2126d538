"""From records to the files of a run: figures, CSV tables and one self-contained page."""

import textwrap
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from bitexp.records import FAILURE_TAG, FINDING_TAG, Record, Table
from bitexp.registry import EXPERIMENTS
from bitexp.reports.document import Report, Section
from bitexp.reports.figure_files import Drawn, draw_figures, house_style, write_figures
from bitexp.reports.front import add_front
from bitexp.reports.headings import sentence
from bitexp.reports.page import page_html, trial_notes
from bitexp.reports.results import places_on_front, results_table
from bitexp.reports.tables import as_csv, as_text, columns_of, varying
from bitexp.settings.objectives import objectives_of
from bitexp.settings.values import show

_CONSOLE_ROWS, _CONSOLE_NOTES, _LONGEST_NOTE, _LONGEST_VALUE = 40, 10, 300, 60


def _reporter(kind: str) -> Any:
    """A module with ``HEADLINE``, ``finding(trial)``, ``trial_figure(trial)`` and ``report``."""
    return import_module(EXPERIMENTS[kind].reporter)


def add_findings(kind: str, trial: Record) -> None:
    """Gives a trial and each of its networks a sentence on what it found."""
    for record in (trial, *trial.children):
        failure = record.tags.get(FAILURE_TAG)
        found = sentence(f"failed: {failure}") if failure else _reporter(kind).finding(record)
        record.tags[FINDING_TAG] = found


def _write_tables(tables: Mapping[str, Any], folder: Path) -> None:
    for name, table in tables.items():
        if table:
            (folder / f"{name}.csv").write_text(as_csv(table), "utf-8", "backslashreplace")


def write_trial(kind: str, trial: Record, folder: Path) -> None:
    """Writes a trial's tables and its figure."""
    _write_tables(trial.tables, folder)
    with house_style():
        if figure := _reporter(kind).trial_figure(trial):
            figure.savefig(folder / "figure.png", dpi=100, pil_kwargs={"compress_level": 1})


def _labels(sweep: Record) -> list[str]:
    """The parameters that tell the trials apart."""
    names = columns_of([trial.params for trial in sweep.children])
    return varying(sweep.children, names) or names


def _headline(sweep: Record) -> Table:
    trials, objectives = sweep.children, [each.metric for each in objectives_of(sweep.params)]
    metrics = dict.fromkeys([*_reporter(sweep.tags["bitexp.experiment"]).HEADLINE, *objectives])
    shown = _labels(sweep)
    searched = sweep.params["sampler"] != "grid"
    return [
        {name: _parameter(trial.params.get(name)) for name in shown}
        | {name: trial.metrics[name] for name in metrics if name in trial.metrics}
        | ({"side": trial.tags["bitexp.side"]} if searched else {})
        | place
        for trial, place in zip(trials, places_on_front(sweep), strict=True)
    ]


def _parameter(value: Any) -> str:
    if isinstance(value, float) and len(show(value)) > 8:
        return f"{value:.4g}"
    text = show(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def console_summary(sweep: Record) -> str:
    """The headline table, the trials' notes and the finding, as text."""
    table = _headline(sweep)
    more = [f"and {len(table) - _CONSOLE_ROWS} rows before these, in results.csv"] * (
        len(table) > _CONSOLE_ROWS
    )
    notes = [
        textwrap.shorten(note, _LONGEST_NOTE, placeholder="...") for note in trial_notes(sweep)
    ]
    if (unshown := len(notes) - _CONSOLE_NOTES) > 1:
        notes[_CONSOLE_NOTES:] = [f"and {unshown} more notes, in the report"]
    return "\n".join([as_text(table[-_CONSOLE_ROWS:]), *more, *notes, "", sweep.tags[FINDING_TAG]])


def write_analysis(record: Record, folder: Path) -> None:
    """Writes the report on one model."""
    from bitexp.reports.analysis import analysis_report

    report = analysis_report(record)
    write_report(report, draw_figures(report.sections), folder)


def build_report(sweep: Record) -> Report:
    """A sweep's own sections, then its trials and its settings. The trials gain its notes."""
    if sweep.params["sampler"] == "grid":
        report = _reporter(sweep.tags["bitexp.experiment"]).report(sweep)
    else:
        from bitexp.reports.search import search_report

        report = search_report(sweep)
    if len(objectives_of(sweep.params)) > 1:
        add_front(report)
    for trial in sweep.children:
        trial.notes += report.trial_notes.get(trial.name, [])
    report.summary.tags[FINDING_TAG] = report.findings[0]
    facts = sweep.params | {
        k: v for k, v in sweep.tags.items() if k.startswith(("version.", "digest."))
    }
    text = "results.csv holds every metric."
    report.sections += [
        Section("trials", "Trials", text, table=_headline(sweep), labels=len(_labels(sweep))),
        Section("settings", "Settings", table=[{"name": k, "value": v} for k, v in facts.items()]),
    ]
    report.files["results"] = results_table(sweep)
    return report


def write_report(report: Report, figures: dict[str, Drawn], folder: Path) -> None:
    """Writes the tables, the figures and the page that holds them."""
    _write_tables(report.files, folder)
    write_figures(figures, folder / "figures")
    (folder / "report.html").write_text(page_html(report, figures), "utf-8", "backslashreplace")
