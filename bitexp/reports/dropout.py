"""The report of a dropout sweep."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bitexp.models.stack.convergence import has_converged, learning_notes
from bitexp.records import NOT_ENOUGH_DATA, Record, Table, finite
from bitexp.reports import dropout_figures as figures
from bitexp.reports.claims import CORRELATIONS, claims
from bitexp.reports.document import Report, Section
from bitexp.reports.drawing import curve, plain_panel
from bitexp.reports.networks import SETTINGS, Layout, against_first, only_learnt, sample, values_of
from bitexp.reports.statistics import Estimate, mean_interval, spearman
from bitexp.reports.tables import cell, interval, label_of, varying
from bitexp.settings.values import show

HEADLINE = (
    "effective_rate",
    "robustness",
    "smearing",
    "h_c",
    "epochs",
    "converged",
    "control_robustness",
)
_MEASURES = ("robustness", "smearing", "h_c")
_BANDS = (
    "Bands are 95% t-intervals; + and \N{MINUS SIGN} mark Mann-Whitney p < 0.05 against the "
    "first value, uncorrected."
)


def trial_figure(trial: Record) -> Figure:
    """Accuracy under FGSM against epsilon, over a trial's networks."""
    figure, axes = plain_panel()
    curves = trial.arrays["fgsm_curves"]
    band = curves.min(axis=0), curves.max(axis=0)
    curve(axes, trial.arrays["fgsm_epsilons"], curves.mean(axis=0), 0, band=band)
    title = f"{trial.name}\nmean and range of {len(curves)} networks"
    axes.set(xlabel="epsilon", ylabel="accuracy under FGSM", ylim=(0, 1), title=title)
    return figure


def report(sweep: Record) -> Report:
    """The claims, figures and tests of a sweep whose trials hold their networks' metrics."""
    layout, result = Layout.of(sweep.children), Report(sweep)
    summary, prefixes = result.summary, ["", *["control_"] * layout.has("control_robustness")]
    metrics = [p + name for p in prefixes for name in _MEASURES if layout.has(p + name)]
    networks = [network for trial in layout.trials for network in trial.children]
    converged = sum(map(has_converged, networks))
    summary.metrics |= {"networks": len(networks), "converged": converged / len(networks)}
    summary.metrics |= {
        metric: float(values_of(layout.trials, metric).mean()) for metric in metrics
    }
    for metric in metrics:
        summary.histories[f"{metric}_by_{layout.axis}"] = _history(layout, metric)
    counted = " ".join(
        [
            f"{converged} of {len(networks)} networks converged.",
            *learning_notes(networks),
            "Claims rest on networks that converged, and the control's on those that had learnt "
            "by then. A claim is supported or contradicted when the 95% interval of its effect "
            "excludes zero.",
        ]
    )
    tests = _tests(layout, metrics, summary)
    result.sections = [
        Section("claims", "The paper's claims", counted, table=_claims(layout, prefixes, summary)),
        *_figures(sweep, layout),
        Section("means", "Means", "With 95% t-intervals.", table=_means(layout, metrics)),
        Section(
            "tests",
            f"Tests against the first {SETTINGS[layout.axis]}",
            "Two-sided Mann-Whitney U." if tests else "No setting was swept.",
            table=tests,
        ),
        Section(
            "correlations",
            "Spearman correlations",
            "Pooled values mix in the swept setting and the length of training; values within "
            "trials do not.",
            table=_correlations(layout, prefixes, summary),
        ),
    ]
    result.files = {
        "tests": tests,
        "claims": [
            {"claim": claim.statement, "control": bool(prefix), "effect": claim.effect}
            | (finite(claim.estimate._asdict()) if claim.estimate else {})
            | {"verdict": claim.verdict}
            for prefix in prefixes
            for claim in claims(layout.trials, prefix)
        ],
        "networks": [{**dict(sorted(n.metrics.items())), "run_id": n.run_id} for n in networks],
    }
    return result


def _history(layout: Layout, metric: str) -> list[tuple[int, float]]:
    """MLflow's steps are whole numbers: rates count in thousandths, weight decays by rank."""
    trials = sorted(layout.baseline, key=lambda trial: trial.params[layout.axis])
    scale = {"rate": 1000, "width": 1}.get(layout.axis)
    steps = [round(t.params[layout.axis] * scale) if scale else i for i, t in enumerate(trials)]
    return [
        (s, t.metrics[metric]) for s, t in zip(steps, trials, strict=True) if metric in t.metrics
    ]


def _figures(sweep: Record, layout: Layout) -> list[Section]:
    classes, first, by = sweep.arrays["classes"], layout.trials[0], SETTINGS[layout.axis]
    wanted = [
        (
            "robustness" if layout.has("robustness") else "control_robustness",
            Section(
                "figure5_robustness",
                f"Figure 5. Robustness against {by}",
                f"{_BANDS} Longer training lowers robustness by itself, so read the control "
                "beside the stop rule.",
                partial(figures.robustness, layout),
            ),
        ),
        (
            "robustness",
            Section(
                "figure4_accuracy",
                f"Figure 4. Accuracy, robustness and smearing against {by}",
                "",
                partial(figures.accuracy, layout),
            ),
        ),
        (
            "robustness",
            Section(
                "figure6_classes",
                "Figure 6. Accuracy of each class",
                "",
                partial(figures.class_accuracy, layout, classes),
            ),
        ),
        (
            "smearing",
            Section(
                "figure7_smearing",
                "Figure 7. Smearing",
                "Each dot is a network. Smearing compares only at equal image, class and node "
                "counts; see smearing_shuffled in the means for what meaningless labels give.",
                partial(figures.measure, layout, "smearing", [("smearing", "robustness")]),
            ),
        ),
        (
            "h_c",
            Section(
                "figure8_h_c",
                "Figure 8. H_c",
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
            "Figure 2. FGSM",
            "",
            partial(figures.fgsm, layout, sweep.arrays["fgsm_example"]),
        )
    )
    if "relay_matrix" in first.arrays:
        draw = partial(figures.modules, first, classes)
        sections.append(
            Section(
                "figure1b_3c_modules",
                "Figures 1B and 3C. Functional modules",
                f"One network of {first.name}.",
                draw,
            )
        )
    return sections


def _shown(estimate: Estimate | None) -> str:
    return interval(*estimate[:3]) if estimate else NOT_ENOUGH_DATA


def _claims(layout: Layout, prefixes: list[str], summary: Record) -> Table:
    rows: dict[str, dict] = {}
    for prefix in prefixes:
        for claim in claims(layout.trials, prefix):
            row = rows.setdefault(claim.name, {"claim": claim.statement, "effect": claim.effect})
            label = prefix.replace("_", " ")
            row[f"{label}estimate"] = _shown(claim.estimate) if claim.estimate else ""
            row[f"{label}verdict"] = summary.tags[f"claim.{prefix}{claim.name}"] = claim.verdict
            if claim.estimate:
                summary.metrics |= finite(claim.estimate._asdict(), f"claims/{prefix}{claim.name}/")
    return list(rows.values())


def _means(layout: Layout, metrics: list[str]) -> Table:
    rows = []
    for trial in layout.trials:
        row = {
            name: show(trial.params[name]) for name in varying(layout.trials, SETTINGS) or ["rate"]
        }
        row |= {"effective rate": cell(trial.metrics["effective_rate"])}
        row |= {"converged": f"{sum(map(has_converged, trial.children))} of {len(trial.children)}"}
        for metric in [*metrics, "test_accuracy"]:
            values = sample(trial, metric)
            row[metric] = cell(values[0]) if len(values) == 1 else _shown(mean_interval(values))
        extras = ("epochs", "smearing_shuffled", "zero_gradient")
        rows.append(row | {name: cell(trial.metrics.get(name)) for name in extras})
    return rows


def _tests(layout: Layout, metrics: list[str], summary: Record) -> Table:
    rows, swept = [], varying(layout.trials, SETTINGS)
    for metric in metrics:
        for series in layout.series.values():
            for trial, test in list(zip(series, against_first(series, metric), strict=True))[1:]:
                row: dict = {
                    "metric": metric,
                    "trial": label_of(trial, swept),
                    "difference": _shown(test[0] if test else None),
                }
                if test:
                    row |= finite({"p": test[0].p, "p_holm": test[1]})
                    where = "_".join(f"{name}_{trial.params[name]:g}" for name in swept).replace(
                        "+", ""
                    )
                    summary.metrics |= finite(
                        {"p": test[0].p, "p_holm": test[1]}, f"tests/{metric}/{where}/"
                    )
                rows.append(row)
    return rows


def _correlations(layout: Layout, prefixes: list[str], summary: Record) -> Table:
    rows = []
    for x, y in CORRELATIONS:
        row = {"pair": f"{x}, {y}"}
        for prefix in prefixes:
            learnt = only_learnt(layout.trials, prefix)
            each = [values_of([trial], prefix + x, prefix + y) for trial in learnt]
            trial_of = np.repeat(range(len(each)), list(map(len, each)))
            for scope, groups in (("pooled", None), ("within", trial_of)):
                estimate = spearman(np.concatenate(each), groups)
                row[prefix.replace("_", " ") + scope] = _shown(estimate)
                if estimate:
                    summary.metrics |= finite(
                        estimate._asdict(), f"spearman/{prefix}{x}_{y}_{scope}/"
                    )
        rows.append(row)
    return rows
