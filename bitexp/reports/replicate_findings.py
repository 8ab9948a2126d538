"""What a sweep of replicate networks found, in sentences."""

from bitexp.analysis.convergence import CONTROL, has_converged
from bitexp.records import Record
from bitexp.reports.headings import heading, sentence, values_sentence
from bitexp.reports.networks import Layout, only_learnt, sample, values_of
from bitexp.reports.statistics import difference, spearman
from bitexp.reports.tables import cell, interval
from bitexp.settings.values import show

MEASURES = ("robustness", "strong_robustness", "accuracy", "smearing", "h_c")


def findings(layout: Layout) -> list[str]:
    """How each measure changes along the axis, and whether it does so in the control too."""
    networks, measured = layout.networks, [name for name in MEASURES if layout.has(name)]
    converged = f"{sum(map(has_converged, networks))} of {len(networks)} networks converged"
    if not measured:
        return [sentence(f"{converged}, so there is no result at the stop rule")]
    if not any(map(has_converged, networks)):
        return [sentence(f"{converged}: none has learnt, so the measures mean little")]
    found = [change for name in measured if (change := _change(layout, name))]
    if not found:
        means = {name: float(values_of(layout.trials, name).mean()) for name in measured}
        found = [values_sentence(Record(metrics=means), measured)]
    if link := spearman(values_of(layout.trials, "smearing", "robustness")):
        found.append(f"Smearing and FGSM robustness correlate at {interval(*link[:3])}.")
    return [*found, sentence(converged)]


def _change(layout: Layout, metric: str) -> str | None:
    """From the first to the last value of the axis, at which networks have learnt."""
    trials = sorted(only_learnt(layout.baseline, ""), key=layout.position)
    trials = [trial for trial in trials if len(sample(trial, metric))]
    if len(trials) < 2:
        return None
    ends = trials[0], trials[-1]
    first, last = (cell(float(sample(trial, metric).mean())) for trial in ends)
    start, stop = (show(trial.params[layout.axis]) for trial in ends)
    direction, along = _direction(*ends, metric), f"({heading(layout.axis)} {start} to {stop})"
    if direction:
        text = f"{heading(metric)} {direction} from {first} to {last} {along}"
    else:
        text = f"{heading(metric)} shows no clear change, from {first} to {last} {along}"
    if direction and layout.has(CONTROL + metric):
        in_control = _direction(*ends, CONTROL + metric) == direction
        text += ", also after equal training" if in_control else ", but not after equal training"
    return sentence(text)


def _direction(first: Record, last: Record, metric: str) -> str | None:
    """A change counts if its 95% interval excludes zero."""
    change = difference(sample(last, metric), sample(first, metric))
    if change is None or change.low <= 0 <= change.high:
        return None
    return "rises" if change.value > 0 else "falls"
