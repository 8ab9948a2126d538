"""The tables of a detection report."""

from bitexp.detection.methods import BASELINES, OURS
from bitexp.detection.results import verdict_tag
from bitexp.records import NOT_ENOUGH_DATA, Record, Table
from bitexp.reports.tables import interval

TITLES = {OURS: "bits"} | {name: method.title for name, method in BASELINES.items()}
_FLAGGED = (
    *("svm_caught", "adaptive_evasion_rate", "noise_flagged", "clean_flagged"),
    *("unseen_classes_flagged", "random_noise_flagged", "blur_flagged", "jpeg_flagged"),
)


def _estimate(trial: Record, name: str) -> str:
    if name not in trial.metrics:
        return NOT_ENOUGH_DATA
    return interval(*(trial.metrics.get(name + end) for end in ("", "_low", "_high")))


def flagged(trials: dict[str, Record]) -> Table:
    """A row for each trial: what it catches, and its false alarms."""
    shown = [name for name in _FLAGGED if any(name in t.metrics for t in trials.values())]
    return [
        {"condition": label} | {name: _estimate(trial, name) for name in shown}
        for label, trial in trials.items()
    ]


def by_attack(trial: Record) -> Table:
    """A row for each version of the test images, and a column for each method."""
    rows: dict[str, dict] = {}
    for each in trial.tables["flagged"]:
        if each["method"] != "softmax" and not each["images"].startswith("noise twin"):
            name = each["images"] + ", left out of fitting" * each["left_out"]
            row = rows.setdefault(name, {"images": name, "count": each["count"], TITLES[OURS]: ""})
            row[TITLES[each["method"]]] = interval(each["flagged"], each["low"], each["high"])
    return list(rows.values())


def verdicts(trials: dict[str, Record]) -> Table:
    """A row for each trial and baseline."""
    rows = []
    for label, trial in trials.items():
        compared = [name for name in BASELINES if verdict_tag(name) in trial.tags]
        leaking = " (leaking)" * ("bitexp.leaking" in trial.tags)
        rows += [
            {
                "condition": label,
                "baseline": TITLES[name],
                "AUROC, bits minus baseline": _estimate(trial, f"bits_minus_{name}_auroc"),
                "verdict": trial.tags[verdict_tag(name)] + leaking,
            }
            for name in compared
        ]
        if not compared:
            reason = "no gates" if "latent_auroc" in trial.metrics else NOT_ENOUGH_DATA
            rows.append({"condition": label, "verdict": reason})
    return rows


def by_condition(conditions: dict[str, list[Record]], measure: str) -> Table:
    """A row for each attack, with a column for each detector and for each baseline."""
    everything = [trial for trials in conditions.values() for trial in trials]
    baselines = [b for b in BASELINES if any(f"{b}_{measure}" in t.metrics for t in everything)]
    rows = []
    for label, trials in conditions.items():
        row = {"condition": label}
        for trial in trials:
            column = f"{trial.params['k']} bits" if "k" in trial.params else "stability"
            row[column] = _estimate(trial, f"{OURS}_{measure}")
        for name in (f"{baseline}_{measure}" for baseline in baselines):
            having = next((trial for trial in trials if name in trial.metrics), trials[0])
            row[TITLES[name.removesuffix(f"_{measure}")]] = _estimate(having, name)
        rows.append(row)
    return rows
