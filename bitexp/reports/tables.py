"""Tables for people and for spreadsheets."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from bitexp.errors import printable
from bitexp.records import Record, Table
from bitexp.settings.values import show

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def columns_of(table: Table) -> list[str]:
    """The names of all columns, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in table for name in row))


def as_csv(table: Table) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return (
            f"'{cell}"
            if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
            else cell
        )

    text, columns = io.StringIO(), columns_of(table)
    rows: list[list] = [columns, *([row.get(name) for name in columns] for row in table)]
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return printable(text.getvalue())


def cell(value: Any) -> str:
    """A value to three decimals, or to two digits if it is smaller than that."""
    if not isinstance(value, float):
        return show(value)
    if value.is_integer() and abs(value) > 1:
        return f"{value:.0f}"
    return f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"


def interval(estimate: float | None, low: float | None, high: float | None) -> str:
    """An estimate, with its interval in brackets if it has one."""
    return cell(estimate) if low is None else f"{cell(estimate)} [{cell(low)}, {cell(high)}]"


def as_text(table: Table) -> str:
    """The table in aligned columns, for a terminal."""
    columns = columns_of(table)
    rows = [columns, *([cell(row.get(name)) for name in columns] for row in table)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def varying(trials: Sequence[Record], names: Iterable[str]) -> list[str]:
    """Those of the parameters that take more than one value."""
    return [name for name in names if len({t.params.get(name) for t in trials}) > 1]


def split_by(trials: Sequence[Record], names: Sequence[str]) -> dict[str, list[Record]]:
    """The trials in series, each labelled by its values of the parameters."""
    series = defaultdict(list)
    for trial in trials:
        series[label_of(trial, names)].append(trial)
    return dict(series)


def label_of(trial: Record, names: Sequence[str]) -> str:
    """A trial's values of the parameters, as a legend shows them."""
    values = ((name, trial.params[name]) for name in names if name in trial.params)
    return ", ".join(show(v) if isinstance(v, str) else f"{name} {show(v)}" for name, v in values)
