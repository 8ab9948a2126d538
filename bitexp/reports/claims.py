"""The dropout paper's claims, each judged by the 95% interval of its effect."""

from collections.abc import Iterator
from typing import NamedTuple

from bitexp.records import NOT_ENOUGH_DATA, Record
from bitexp.reports.networks import Layout, only_learnt, sample, values_of
from bitexp.reports.statistics import Estimate, difference, spearman, stronger_predictor

# The pairs that the paper correlates, and the sign that it reports for each.
_CORRELATIONS = {("smearing", "robustness"): -1, ("h_c", "robustness"): 1, ("h_c", "smearing"): 1}
_BEST_WIDTH = 18
_NOT_TESTED = "not tested"
_NOT_LEARNT = "too few networks have learnt"


class Claim(NamedTuple):
    """One of the paper's statements, with the effect that tests it and the verdict."""

    name: str
    statement: str
    effect: str
    estimate: Estimate | None
    verdict: str


def _judged(name: str, statement: str, effect: str, estimate: Estimate | None, sign: int) -> Claim:
    return Claim(
        name, statement, effect, estimate, estimate.verdict(sign) if estimate else NOT_ENOUGH_DATA
    )


def claims(trials: list[Record], prefix: str = "") -> Iterator[Claim]:
    """The claims, judged on networks that have learnt; for ``control_``, after equal training."""
    learnt = only_learnt(trials, prefix)
    lost_networks = sum(len(t.children) for t in learnt) < sum(len(t.children) for t in trials)
    for claim in _claims_on(learnt, prefix):
        if lost_networks and claim.verdict == NOT_ENOUGH_DATA:
            yield claim._replace(verdict=_NOT_LEARNT)
        else:
            yield claim


def _claims_on(trials: list[Record], prefix: str) -> Iterator[Claim]:
    series = Layout.of(trials, "rate").baseline
    by_rate = {trial.params["rate"]: trial for trial in series}
    near = sorted((r for r in by_rate if 0.025 <= r <= 0.075), key=lambda r: abs(r - 0.05))[:1]
    high, positive = (
        sorted(r for r in by_rate if r >= 0.2)[-1:],
        sorted(r for r in by_rate if r > 0),
    )
    for name, statement, metric, rates, sign in (
        ("gain", "Robustness gains near rate 0.05", "robustness", near, 1),
        ("fall", "Robustness falls at high rates", "robustness", high, -1),
        ("smearing_rises", "Smearing rises with dropout", "smearing", positive, 1),
        ("h_c_falls", "H_c falls with dropout", "h_c", positive[-1:], -1),
    ):
        if not rates or 0 not in by_rate:
            yield Claim(name, statement, "the sweep lacks these rates or rate 0", None, _NOT_TESTED)
            continue
        values = values_of([by_rate[rate] for rate in rates], prefix + metric)[:, 0]
        effect = f"{f'rate {rates[0]:g}' if len(rates) == 1 else 'all rates above 0'} minus rate 0"
        yield _judged(
            name, statement, effect, difference(values, sample(by_rate[0], prefix + metric)), sign
        )
    for (x, y), sign in _CORRELATIONS.items():
        statement = (
            f"{x.capitalize()} correlates {'positively' if sign > 0 else 'negatively'} with {y}"
        )
        estimate = spearman(values_of(series, prefix + x, prefix + y))
        yield _judged(f"{x}_{y}", statement, "Spearman, pooled over rates", estimate, sign)
    triples = values_of(series, *(prefix + name for name in ("smearing", "h_c", "robustness")))
    statement = "Smearing predicts robustness better than H_c"
    yield _judged(
        "predictor", statement, "difference of absolute Spearman", stronger_predictor(triples), 1
    )
    yield _width_claim(Layout.of(trials, "width").baseline, prefix + "robustness")


def _width_claim(series: list[Record], metric: str) -> Claim:
    name, statement = "width", f"Width {_BEST_WIDTH} is the most robust"
    others = {trial.params["width"]: sample(trial, metric) for trial in series}
    own = others.pop(_BEST_WIDTH, None)
    if own is None or not others:
        return Claim(
            name, statement, f"the sweep lacks width {_BEST_WIDTH} or others", None, _NOT_TESTED
        )
    # The rival is picked after looking, so the intervals must hold for all widths at once.
    rivals = {
        w: e
        for w, values in others.items()
        if (e := difference(own, values, 1 - 0.05 / len(others)))
    }
    if len(rivals) < len(others):
        return Claim(name, statement, "", None, NOT_ENOUGH_DATA)
    beaten = any(estimate.high < 0 for estimate in rivals.values())
    width = min(rivals, key=lambda w: rivals[w].high if beaten else rivals[w].low)
    return _judged(
        name, statement, f"width {_BEST_WIDTH} minus width {width} (Bonferroni)", rivals[width], 1
    )
