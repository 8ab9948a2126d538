"""What a report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from bitexp.records import Record, Table


@dataclass(frozen=True)
class Section:
    """A figure or a table under a title. ``name`` is the stem of its files.

    The table's first so many columns are the ``labels`` of its rows.
    """

    name: str
    title: str
    text: str = ""
    draw: Callable[[], Figure] | None = None
    table: Table = field(default_factory=list)
    labels: int = 1


@dataclass
class Report:
    """``summary`` holds metrics for the sweep's run; ``files`` are further CSV tables.

    ``trial_notes`` are what only a comparison of trials shows, by the trial's name. The
    first of the ``findings`` stands for all in a list of sweeps, and ``main`` names the section
    that shows them.
    """

    sweep: Record
    sections: list[Section] = field(default_factory=list)
    summary: Record = field(default_factory=Record)
    files: dict[str, Any] = field(default_factory=dict)
    trial_notes: dict[str, list[str]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    main: str = ""
