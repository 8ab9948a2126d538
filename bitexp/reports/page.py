"""A report as one self-contained page, and its opening as a notebook shows it."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from bitexp.errors import listing
from bitexp.records import Record, Table
from bitexp.reports.document import Report, Section
from bitexp.reports.figure_files import Drawn
from bitexp.reports.headings import heading
from bitexp.reports.tables import cell, columns_of

# In characters. MLflow gives a report as little as 480 px of a window of 1280.
_WIDEST_TABLE, _PADDING, _LONGEST_WORD = 76, 3, 22


class _Part(NamedTuple):
    """Some of a table's columns, as text."""

    headings: list[str]
    rows: list[list[str]]


def _parts(table: Table, labels: int) -> list[_Part]:
    """The table in as many parts as fit the page. Each repeats the columns that label its rows."""
    columns = [
        [heading(name), *(cell(row.get(name)) for row in table)] for name in columns_of(table)
    ]

    def width(column: list[str]) -> int:
        # A cell breaks between words, and before an interval but not within one.
        words = (word for text in column for word in _unbroken(text).split(" "))
        return min(max(map(len, words)), _LONGEST_WORD) + _PADDING

    groups: list[list[list[str]]] = [columns[:labels]]
    for column in columns[labels:]:
        if groups[-1][labels:] and sum(map(width, [*groups[-1], column])) > _WIDEST_TABLE:
            groups.append(columns[:labels])
        groups[-1].append(column)
    parts = ([list(map(_unbroken, row)) for row in zip(*group, strict=True)] for group in groups)
    return [_Part(headings, rows) for headings, *rows in parts]


def _unbroken(text: str) -> str:
    estimate, bracket, bounds = text.partition(" [")
    is_interval = bounds.endswith("]") and len(bounds) < _LONGEST_WORD
    return estimate + bracket + bounds.replace(" ", "\N{NO-BREAK SPACE}") if is_interval else text


def trial_notes(sweep: Record) -> list[str]:
    """Each distinct note once, with the trials that have it."""
    names = defaultdict(list)
    for trial in sweep.children:
        for note in trial.notes:
            names[note].append(trial.name)
    return [f"{note} ({listing(trials)})" for note, trials in names.items()]


@cache
def _macros() -> Any:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"parts": _parts, "base64": lambda data: base64.b64encode(data).decode()}
    source = files("bitexp.reports").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).module


def _main_first(report: Report) -> list[Section]:
    return sorted(report.sections, key=lambda section: section.name != report.main)


def page_html(report: Report, figures: Mapping[str, Drawn]) -> str:
    """The findings, the figure that shows them, the notes, and then every other section."""
    notes = [*report.sweep.notes, *trial_notes(report.sweep)]
    return str(_macros().page(report, _main_first(report), figures, notes))


def overview_html(report: Report, figures: Mapping[str, Drawn]) -> str:
    """The findings, the main figure and the trials, with no style of their own."""
    shown = [each for each in _main_first(report) if each.name in (report.main, "trials")]
    return str(_macros().overview(report, shown, figures))
