"""The statistics of any sweep whose trials are replicate networks."""

from collections.abc import Mapping

import numpy as np

from bitexp.analysis.convergence import CONTROL, has_converged
from bitexp.records import FAILURE_TAG, NOT_ENOUGH_DATA, Record, Table, finite
from bitexp.reports.document import Report, Section
from bitexp.reports.gains import CHANGES, gains
from bitexp.reports.headings import heading, values_sentence
from bitexp.reports.networks import Layout, against_first, only_learnt, sample, values_of
from bitexp.reports.replicate_findings import MEASURES, findings
from bitexp.reports.statistics import Estimate, mean_interval, spearman
from bitexp.reports.tables import cell, interval, label_of
from bitexp.settings.values import show

BANDS = (
    "Bands are 95% t-intervals; + and \N{MINUS SIGN} mark Mann-Whitney p < 0.05 against the "
    "first value, uncorrected."
)
_MEASURES = ("robustness", "strong_robustness", "smearing", "h_c")
_PAIRS = (
    *(("smearing", "robustness"), ("smearing", "strong_robustness")),
    *(("h_c", "robustness"), ("h_c", "strong_robustness"), ("h_c", "smearing")),
)
_EXTRAS = ("effective_rate", "epochs", "smearing_shuffled", "zero_gradient")


def finding(record: Record) -> str:
    """The measures of a network, or their means over a trial's."""
    return values_sentence(record, MEASURES)


def shown(estimate: Estimate | None) -> str:
    """An estimate with its interval, or the reason that there is none."""
    return interval(*estimate[:3]) if estimate else NOT_ENOUGH_DATA


def replicates_report(
    sweep: Record, layout: Layout, own: list[Section], curves: Mapping[str, Layout]
) -> Report:
    """An experiment's own sections, and then the gains, means, tests and correlations.

    Each metric is logged along each of the ``curves``, as ``<metric>_by_<its name>``.
    """
    main = next((section.name for section in own if section.draw), "means")
    result, networks = (
        Report(sweep, list(own), findings=findings(layout), main=main),
        layout.networks,
    )
    summary = result.summary
    metrics = [p + name for p in layout.prefixes for name in _MEASURES if layout.has(p + name)]
    converged = sum(map(has_converged, networks))
    summary.metrics |= {"networks": len(networks), "converged": converged / len(networks)}
    for metric in metrics:
        summary.metrics[metric] = float(values_of(layout.trials, metric).mean())
        for name, along in curves.items():
            summary.histories[f"{metric}_by_{name}"] = _history(along, metric)
    _add_gains(result, layout)
    tests, correlations = _tests(layout, metrics), _correlations(layout)
    summary.metrics |= _headline_correlations(correlations)
    result.sections += [
        Section(
            "means",
            "Means",
            "With 95% t-intervals.",
            table=_means(layout, metrics),
            labels=len(layout.swept) or 1,
        ),
        Section(
            "tests",
            f"Tests against the first {layout.title}",
            "Two-sided Mann-Whitney U." if tests else "No setting was swept.",
            table=[row | {"metric": heading(row["metric"])} for row in tests],
        ),
        Section(
            "correlations",
            "Spearman correlations",
            "Pooled values mix in the swept setting and the length of training; values within "
            "trials do not.",
            table=_by_pair(correlations),
        ),
    ]
    result.files |= {"tests": tests, "correlations": correlations}
    result.files["networks"] = [
        dict(sorted(network.metrics.items()))
        | {name: value for name, value in trial.params.items() if isinstance(value, str)}
        | ({"failure": network.tags[FAILURE_TAG]} if FAILURE_TAG in network.tags else {})
        | {"run_id": network.run_id}
        for trial in layout.trials
        for network in trial.children
    ]
    return result


def _history(layout: Layout, metric: str) -> list[tuple[int, float]]:
    """MLflow's steps are whole numbers: dropout counts in thousandths, other fractions by rank."""
    trials = sorted(layout.baseline, key=layout.position)
    places = [layout.position(trial) for trial in trials]
    steps = list(range(len(trials)))
    if layout.axis == "rate" and "effective_rate" in trials[0].metrics:
        steps = [round(place * 1000) for place in places]
    elif all(isinstance(place, int) for place in places):
        steps = list(map(int, places))
    return [
        (s, t.metrics[metric]) for s, t in zip(steps, trials, strict=True) if metric in t.metrics
    ]


def _add_gains(result: Report, layout: Layout) -> None:
    table, rows = [], []
    for prefix in layout.prefixes:
        if not layout.has(f"{prefix}strong_robustness"):
            continue
        for gain in gains(layout.trials, prefix):
            trial, is_control = label_of(gain.trial, layout.swept), prefix == CONTROL
            table.append(
                {"trial": f"{trial}, control" if is_control else trial}
                | {name: shown(gain.changes[name]) for name in CHANGES if name in gain.changes}
                | {"FGSM's gain": gain.verdict}
            )
            row: dict = {"trial": trial, "control": is_control, "verdict": gain.verdict}
            for name, (value, low, high, _) in gain.changes.items():
                row |= {name: value, f"{name}_low": low, f"{name}_high": high}
            rows.append(row)
            if warning := gain.warning(prefix):
                result.trial_notes.setdefault(gain.trial.name, []).append(warning)
    if table:
        text = (
            f"Each trial minus {layout.trials[0].name}, with Welch's 95% interval. A network can "
            "resist FGSM's one step without being robust, so trust only a gain that holds."
        )
        result.sections.append(Section("gains", "Gains under both attacks", text, table=table))
        result.files["gains"] = rows


def _means(layout: Layout, metrics: list[str]) -> Table:
    rows = []
    for trial in layout.trials:
        row = {name: show(trial.params[name]) for name in layout.swept or [layout.axis]}
        row["converged"] = f"{sum(map(has_converged, trial.children))} of {len(trial.children)}"
        for metric in [*metrics, *filter(layout.has, ("accuracy", "test_accuracy"))]:
            values = sample(trial, metric)
            row[metric] = cell(values[0]) if len(values) == 1 else shown(mean_interval(values))
        rows.append(row | {n: cell(trial.metrics[n]) for n in _EXTRAS if n in trial.metrics})
    return rows


def _tests(layout: Layout, metrics: list[str]) -> Table:
    rows = []
    for metric in metrics:
        for series in layout.series.values():
            for trial, test in list(zip(series, against_first(series, metric), strict=True))[1:]:
                row: dict = {
                    "metric": metric,
                    "trial": label_of(trial, layout.swept),
                    "difference": shown(test[0] if test else None),
                }
                if test:
                    row |= finite({"p": test[0].p, "p_holm": test[1]})
                rows.append(row)
    return rows


def _correlations(layout: Layout) -> Table:
    rows = []
    measured = {name for name in _MEASURES for p in layout.prefixes if layout.has(p + name)}
    for x, y in filter(measured.issuperset, _PAIRS):
        for prefix in layout.prefixes:
            learnt = only_learnt(layout.trials, prefix)
            each = [values_of([trial], prefix + x, prefix + y) for trial in learnt]
            trial_of = np.repeat(range(len(each)), list(map(len, each)))
            for scope, groups in (("pooled", None), ("within", trial_of)):
                estimate = spearman(np.concatenate(each), groups)
                row = {"x": x, "y": y, "control": prefix == CONTROL, "scope": scope}
                rows.append(row | (finite(estimate._asdict()) if estimate else {}))
    return rows


def _headline_correlations(rows: Table) -> dict[str, float]:
    """The paper's three, pooled and within trials."""
    return {
        f"spearman/{row['x']}_{row['y']}_{row['scope']}/value": row["value"]
        for row in rows
        if "value" in row and not row["control"] and row["y"] != "strong_robustness"
    }


def _by_pair(rows: Table) -> Table:
    table: dict[str, dict] = {}
    for row in rows:
        pair = f"{heading(row['x'])}, {heading(row['y'])}"
        column = {"pooled": "pooled", "within": "within trials"}[row["scope"]]
        bounds = (row.get(name) for name in ("value", "low", "high"))
        text = interval(*bounds) if "value" in row else NOT_ENOUGH_DATA
        table.setdefault(pair, {"pair": pair})[column + ", control" * row["control"]] = text
    return list(table.values())
