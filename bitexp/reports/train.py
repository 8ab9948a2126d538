"""The report of a sweep over a user's own training."""

from functools import partial

from bitexp.records import Record
from bitexp.reports import replicate_figures as figures
from bitexp.reports.document import Report, Section
from bitexp.reports.networks import Layout
from bitexp.reports.replicate_figures import trial_figure
from bitexp.reports.replicates import BANDS, finding, replicates_report

__all__ = ["HEADLINE", "finding", "report", "trial_figure"]

HEADLINE = ("accuracy", "robustness", "strong_robustness", "smearing", "h_c", "converged")


def report(sweep: Record) -> Report:
    """The figures and tests of a sweep whose trials hold their networks' metrics."""
    layout, sections = Layout.of(sweep.children), []
    if metrics := [name for name in HEADLINE[:-1] if layout.has(name)]:
        draw = partial(figures.trends, layout, metrics)
        sections.append(Section("measures", f"The measures against {layout.title}", BANDS, draw))
    pairs = [(x, y) for x in ("smearing", "h_c") for y in ("robustness", "strong_robustness")]
    if pairs := [pair for pair in pairs if all(map(layout.has, pair))]:
        draw = partial(figures.scatters, layout, pairs)
        title = "Robustness against smearing and H_c"
        sections.append(Section("scatter", title, "Each dot is a network.", draw))
    return replicates_report(sweep, layout, sections, {"setting": layout})
