"""What a detection sweep and each of its trials found, in sentences."""

from collections.abc import Iterable

from bitexp.detection.methods import BASELINES
from bitexp.detection.results import verdict_tag
from bitexp.records import Record
from bitexp.reports.headings import joined, sentence, values_sentence
from bitexp.reports.tables import split_by

_NAMES = {"selected": "selected bits", "stability": "stability bits"}


def _span(trials: Iterable[Record], metric: str, form: str = ".2f") -> str:
    """A metric's value, or its least and greatest."""
    values = sorted(trial.metrics[metric] for trial in trials if metric in trial.metrics)
    return "\N{EN DASH}".join(
        dict.fromkeys(format(value, form) for value in (values[0], values[-1]))
    )


def _result(name: str, trials: list[Record]) -> str:
    leaking = " (leaking)" * any("bitexp.leaking" in trial.tags for trial in trials)
    ours, latent = _span(trials, "svm_auroc"), _span(trials, "latent_auroc")
    noise = _span(trials, "noise_flagged", ".0%")
    return sentence(
        f"{name}{leaking} reach AUROC {ours} (embedding {latent}) and flag {noise} of noise twins"
    )


def finding(trial: Record) -> str:
    """A trial's detector beside the embedding, and its share of the noise twins."""
    if "svm_auroc" not in trial.metrics:
        return values_sentence(trial, ["latent_auroc"])
    return _result(_NAMES[trial.params.get("features", "selected")], [trial])


def findings(trials: list[Record]) -> list[str]:
    """The result and the verdicts of each kind of features, the better first, and their limits."""
    fitted = [trial for trial in trials if "svm_auroc" in trial.metrics]
    if not fitted:
        return [finding(trials[0])]
    kinds = {
        _NAMES.get(n, _NAMES["selected"]): own for n, own in split_by(fitted, ["features"]).items()
    }
    found = []
    for name in sorted(kinds, key=lambda n: -min(t.metrics["svm_auroc"] for t in kinds[n])):
        found += [_result(name, kinds[name]), *_verdicts(kinds[name])]
    found.append(
        f"The attacks fool the model on {_span(fitted, 'attack_success', '.0%')} of images."
    )
    if any("adaptive_evasion_rate" in trial.metrics for trial in fitted):
        share = _span(fitted, "adaptive_evasion_rate", ".0%")
        return [*found, f"An attack that knows the detector gets past it on {share} of images."]
    return [*found, "No attack here knows the detector; expect one that does to get past it."]


def _verdicts(trials: list[Record]) -> list[str]:
    """Against every baseline that is no part of our own detector, by the AUROC's interval."""
    rivals = [name for name, method in BASELINES.items() if not method.is_ablation]
    verdicts = [
        {n: t.tags[verdict_tag(n)] for n in rivals if verdict_tag(n) in t.tags} for t in trials
    ]
    if not any(verdicts):
        return []
    wins = sum(set(each.values()) == {"bits better"} for each in verdicts)
    text = f"they beat every baseline in {wins} of {len(trials)} trials"
    ahead = [n for n in rivals if any(each.get(n) == f"{n} better" for each in verdicts)]
    if ahead:
        text += f", and in some fall behind {joined(BASELINES[name].title for name in ahead)}"
    return [sentence(text)]
