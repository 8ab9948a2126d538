"""From records to the files of a run: figures, CSV tables and one self-contained page."""

import base64
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import style

from bitexp.errors import listing
from bitexp.records import Record, Table
from bitexp.registry import EXPERIMENTS
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import STYLE
from bitexp.reports.front import add_front
from bitexp.reports.results import places_on_front, results_table
from bitexp.reports.tables import as_csv, as_text, cell, columns_of, varying
from bitexp.settings.objectives import objectives_of
from bitexp.settings.values import show

_DPI = 150
_CONSOLE_ROWS, _CONSOLE_NOTES = 40, 10


def _reporter(kind: str) -> Any:
    """A module with ``HEADLINE`` metrics, ``trial_figure(trial)`` and ``report(sweep)``."""
    return import_module(EXPERIMENTS[kind].reporter)


@contextmanager
def _drawing() -> Iterator[None]:
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _write_tables(tables: Mapping[str, Any], folder: Path) -> None:
    for name, table in tables.items():
        if table:
            (folder / f"{name}.csv").write_text(as_csv(table), "utf-8", "backslashreplace")


def write_trial(kind: str, trial: Record, folder: Path) -> None:
    """Writes a trial's tables and its figure."""
    _write_tables(trial.tables, folder)
    with _drawing():
        if figure := _reporter(kind).trial_figure(trial):
            figure.savefig(folder / "figure.png", dpi=100, pil_kwargs={"compress_level": 1})


def _headline(sweep: Record) -> Table:
    trials, objectives = sweep.children, [each.metric for each in objectives_of(sweep.params)]
    metrics = dict.fromkeys([*_reporter(sweep.tags["bitexp.experiment"]).HEADLINE, *objectives])
    names = columns_of([trial.params for trial in trials])
    shown = varying(trials, names) or names
    searched = sweep.params["sampler"] != "grid"
    return [
        {name: _parameter(trial.params.get(name)) for name in shown}
        | {name: trial.metrics[name] for name in metrics if name in trial.metrics}
        | ({"side": trial.tags["bitexp.side"]} if searched else {})
        | place
        for trial, place in zip(trials, places_on_front(sweep), strict=True)
    ]


def _parameter(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) and len(show(value)) > 8 else show(value)


def _trial_notes(sweep: Record) -> list[str]:
    names = defaultdict(list)
    for trial in sweep.children:
        for note in trial.notes:
            names[note].append(trial.name)
    return [f"{note} ({listing(trials)})" for note, trials in names.items()]


def console_summary(sweep: Record) -> str:
    """The headline table and the trials' notes, as text."""
    table = _headline(sweep)
    more = [f"and {len(table) - _CONSOLE_ROWS} rows before these, in results.csv"] * (
        len(table) > _CONSOLE_ROWS
    )
    notes = _trial_notes(sweep)
    if (unshown := len(notes) - _CONSOLE_NOTES) > 1:
        notes[_CONSOLE_NOTES:] = [f"and {unshown} more notes, in the report"]
    return "\n".join([as_text(table[-_CONSOLE_ROWS:]), *more, *notes])


def write_analysis(record: Record, folder: Path) -> None:
    """Writes the report on one model."""
    from bitexp.reports.analysis import analysis_report

    write_report(analysis_report(record), folder)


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
    facts = sweep.params | {
        k: v for k, v in sweep.tags.items() if k.startswith(("version.", "digest."))
    }
    report.sections += [
        Section("trials", "Trials", "results.csv holds every metric.", table=_headline(sweep)),
        Section("settings", "Settings", table=[{"name": k, "value": v} for k, v in facts.items()]),
    ]
    report.files["results"] = results_table(sweep)
    return report


def write_figures(sections: list[Section], folder: Path) -> dict[str, dict[str, Any]]:
    """Saves each figure as PNG and PDF, and returns what the page needs to show it."""
    images = {}
    (folder / "figures").mkdir(exist_ok=True)
    with _drawing():
        for section in sections:
            if section.draw:
                figure, path = section.draw(), folder / "figures" / f"{section.name}.png"
                figure.savefig(path, dpi=_DPI)
                figure.set_layout_engine(None)
                figure.savefig(path.with_suffix(".pdf"), dpi=_DPI)
                data = base64.b64encode(path.read_bytes()).decode()
                images[section.name] = {"data": data, "width": round(figure.get_figwidth() * 100)}
    return images


def write_report(report: Report, folder: Path) -> None:
    """Writes the tables, the figures and the page that holds them."""
    _write_tables(report.files, folder)
    source = files("bitexp.reports").joinpath("page.html").read_text(encoding="utf-8")
    page = (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(source)
        .render(
            sweep=report.sweep,
            notes=[*report.sweep.notes, *_trial_notes(report.sweep)],
            sections=report.sections,
            images=write_figures(report.sections, folder),
            cell=cell,
            columns_of=columns_of,
        )
    )
    (folder / "report.html").write_text(page, "utf-8", "backslashreplace")
