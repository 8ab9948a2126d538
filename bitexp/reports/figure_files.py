"""Figures as PNG and PDF. Drawing is most of a repeated sweep's time, so the cache keeps them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import style

from bitexp.records import Record
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import STYLE
from bitexp.store import Store, digest, digest_bytes, make_key, serialise

_DPI = 150
_FORMATS = ("png", "pdf")


class Drawn(NamedTuple):
    """A figure's two files, and its width on a page in pixels."""

    png: bytes
    pdf: bytes
    width: int


@contextmanager
def house_style() -> Iterator[None]:
    """Figures that are made within this ignore the user's own style."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def draw_figures(sections: list[Section]) -> dict[str, Drawn]:
    """Each section's figure, by the section's name."""
    figures = {}
    with house_style():
        for section in sections:
            if section.draw:
                figure, png, pdf = section.draw(), io.BytesIO(), io.BytesIO()
                figure.savefig(png, format="png", dpi=_DPI)
                figure.set_layout_engine(None)
                figure.savefig(pdf, format="pdf", dpi=_DPI)
                width = round(figure.get_figwidth() * 100)
                figures[section.name] = Drawn(png.getvalue(), pdf.getvalue(), width)
    return figures


def cached_figures(report: Report, store: Store) -> dict[str, Drawn]:
    """The report's figures, drawn only if this code has not drawn them from these results."""
    key = make_key("figures", code=_code_digest(), results=_results_digest(report.sweep))
    if key in store:
        files, widths = store.get(key)
        return {
            name: Drawn(files[f"{name}.png"].tobytes(), files[f"{name}.pdf"].tobytes(), width)
            for name, width in widths.items()
        }
    figures = draw_figures(report.sections)
    files = {
        f"{name}.{kind}": np.frombuffer(getattr(drawn, kind), np.uint8)
        for name, drawn in figures.items()
        for kind in _FORMATS
    }
    store.put(key, files, {name: drawn.width for name, drawn in figures.items()})
    return figures


def write_figures(figures: dict[str, Drawn], folder: Path) -> None:
    """Writes both files of each figure."""
    folder.mkdir(exist_ok=True)
    for name, drawn in figures.items():
        for kind in _FORMATS:
            (folder / f"{name}.{kind}").write_bytes(getattr(drawn, kind))


@cache
def _code_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return digest(digest_bytes(*sources), version("matplotlib"), version("optuna"))


def _results_digest(sweep: Record) -> str:
    """All but the sweep's name and tags, which hold run ids and appear in no figure."""

    def of(record: Record) -> list:
        arrays = digest_bytes(serialise(record.arrays)) if record.arrays else ""
        side, children = record.tags.get("bitexp.side"), list(map(of, record.children))
        return [record.params, record.metrics, record.tables, side, arrays, children]

    return digest(of(sweep), [trial.name for trial in sweep.children])
