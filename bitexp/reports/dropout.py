"""The report of a dropout sweep."""

from functools import partial

from bitexp.analysis.convergence import has_converged, learning_notes
from bitexp.records import Record, Table, finite
from bitexp.reports import dropout_figures as figures
from bitexp.reports.claims import claims
from bitexp.reports.document import Report, Section
from bitexp.reports.networks import Layout
from bitexp.reports.replicate_figures import trends, trial_figure
from bitexp.reports.replicates import BANDS, finding, replicates_report, shown

__all__ = ["HEADLINE", "finding", "report", "trial_figure"]

HEADLINE = (
    *("effective_rate", "accuracy", "robustness", "strong_robustness", "smearing", "h_c"),
    *("epochs", "converged", "control_robustness"),
)
_TITLES = {"rate": "dropout rate", "width": "hidden nodes", "l1_penalty": "L1 penalty"}


def report(sweep: Record) -> Report:
    """The claims, figures and tests of a sweep whose trials hold their networks' metrics."""
    layout, verdicts = Layout.of(sweep.children, titles=_TITLES), Record()
    networks = layout.networks
    counted = " ".join(
        [
            f"{sum(map(has_converged, networks))} of {len(networks)} networks converged.",
            *learning_notes(networks),
            "Claims rest on networks that converged, and the control's on those that had learnt "
            "by then. A claim is supported or contradicted when the 95% interval of its effect "
            "excludes zero.",
        ]
    )
    judged = Section("claims", "The paper's claims", counted, table=_claims(layout, verdicts))
    curves = {"rate": Layout.of(sweep.children, "rate"), layout.axis: layout}
    result = replicates_report(sweep, layout, [judged, *_figures(sweep, layout)], curves)
    result.summary.absorb(verdicts)
    result.files["claims"] = [
        {"claim": claim.statement, "control": bool(prefix), "effect": claim.effect}
        | (finite(claim.estimate._asdict()) if claim.estimate else {})
        | {"verdict": claim.verdict}
        for prefix in layout.prefixes
        for claim in claims(layout.trials, prefix)
    ]
    return result


def _figures(sweep: Record, layout: Layout) -> list[Section]:
    if "classes" not in sweep.arrays:
        return []
    classes, first, by = sweep.arrays["classes"], layout.trials[0], layout.title
    strong = [f"{prefix}strong_robustness" for prefix in layout.prefixes]
    wanted = [
        (
            "robustness" if layout.has("robustness") else "control_robustness",
            Section(
                "figure5_robustness",
                f"Robustness against {by} (the paper's figure 5)",
                f"{BANDS} Longer training lowers robustness by itself, so read the control "
                "beside the stop rule.",
                partial(figures.robustness, layout),
            ),
        ),
        (
            "strong_robustness",
            Section(
                "strong_robustness",
                f"Robustness under the strong attack against {by}",
                "At the stop rule, and in the control." if strong[1:] else "",
                partial(trends, layout, strong),
            ),
        ),
        (
            "robustness",
            Section(
                "figure4_accuracy",
                f"Accuracy, robustness and smearing against {by} (the paper's figure 4)",
                "",
                partial(figures.accuracy, layout),
            ),
        ),
        (
            "robustness",
            Section(
                "figure6_classes",
                "Accuracy of each class (the paper's figure 6)",
                "",
                partial(figures.class_accuracy, layout, classes),
            ),
        ),
        (
            "smearing",
            Section(
                "figure7_smearing",
                "Smearing (the paper's figure 7)",
                "Each dot is a network. Smearing compares only at equal image, class and node "
                "counts; the table of means has what shuffled labels give.",
                partial(figures.measure, layout, "smearing", [("smearing", "robustness")]),
            ),
        ),
        (
            "h_c",
            Section(
                "figure8_h_c",
                "H_c (the paper's figure 8)",
                "High H_c means that the classes rely on the same weights.",
                partial(
                    figures.measure, layout, "h_c", [("h_c", "robustness"), ("smearing", "h_c")]
                ),
            ),
        ),
    ]
    sections = [section for metric, section in wanted if layout.has(metric)]
    sections.append(
        Section(
            "figure2_fgsm",
            "FGSM (the paper's figure 2)",
            "",
            partial(figures.fgsm, layout, sweep.arrays["fgsm_example"]),
        )
    )
    if "relay_matrix" in first.arrays:
        draw = partial(figures.modules, first, classes)
        sections.append(
            Section(
                "figure1b_3c_modules",
                "Functional modules (the paper's figures 1B and 3C)",
                f"One network of {first.name}.",
                draw,
            )
        )
    return sections


def _claims(layout: Layout, summary: Record) -> Table:
    rows: dict[str, dict] = {}
    for prefix in layout.prefixes:
        for claim in claims(layout.trials, prefix):
            row = rows.setdefault(claim.name, {"claim": claim.statement, "effect": claim.effect})
            label = prefix.replace("_", " ")
            row[f"{label}estimate"] = shown(claim.estimate) if claim.estimate else ""
            row[f"{label}verdict"] = summary.tags[f"claim.{prefix}{claim.name}"] = claim.verdict
    return list(rows.values())
