"""Estimates with 95% intervals. Each is None where there are too few values to make it."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import stats

_RESAMPLES = 1000


class Estimate(NamedTuple):
    """A value, an interval that holds it, and the p-value of its test if it has one."""

    value: float
    low: float
    high: float
    p: float | None = None

    def verdict(self, expected_sign: int) -> str:
        """What the interval says of a claim that the value has this sign."""
        if self.low <= 0 <= self.high:
            return "inconclusive"
        return "supported" if self.value * expected_sign > 0 else "contradicted"


def mean_interval(values: np.ndarray) -> Estimate | None:
    """The mean with its t-interval."""
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return Estimate(values.mean(), values.mean() - half, values.mean() + half)


def difference(values: np.ndarray, baseline: np.ndarray, level: float = 0.95) -> Estimate | None:
    """The difference of means with Welch's interval, and the two-sided Mann-Whitney p."""
    if min(len(values), len(baseline)) < 2 or np.ptp(values) + np.ptp(baseline) == 0:
        return None
    errors = np.array([each.var(ddof=1) / len(each) for each in (values, baseline)])
    freedom = errors.sum() ** 2 / (errors**2 / [len(values) - 1, len(baseline) - 1]).sum()
    effect, half = (
        values.mean() - baseline.mean(),
        stats.t.ppf((1 + level) / 2, freedom) * errors.sum() ** 0.5,
    )
    return Estimate(
        effect, effect - half, effect + half, stats.mannwhitneyu(values, baseline).pvalue
    )


def holm(p_values: list[float]) -> list[float]:
    """The p-values after Holm's correction for testing them all, in the same order."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def spearman(pairs: np.ndarray, groups: np.ndarray | None = None) -> Estimate | None:
    """The rank correlation of two columns, with Bonett and Wright's interval.

    With ``groups``, ranks are taken within each group, which removes whatever the groups differ in.
    """
    groups = np.zeros(len(pairs)) if groups is None else groups
    ranks, distinct = np.empty(pairs.shape), np.unique(groups)
    for group in distinct:
        rows = groups == group
        ranks[rows] = stats.rankdata(pairs[rows], axis=0) / (rows.sum() + 1) - 0.5
    count = len(pairs) - len(distinct) + 1
    if count < 5 or not np.ptp(ranks, axis=0).all():
        return None
    rho = stats.pearsonr(*ranks.T).statistic
    # Fisher's interval collapses at a perfect ranking, so that counts as one swap from perfect.
    nearly = 1 - 12 / (count**3 - count)
    r = np.clip(rho, -nearly, nearly)
    half = stats.norm.ppf(0.975) * ((1 + r**2 / 2) / (count - 3)) ** 0.5
    low, high = np.tanh(np.arctanh(r) + np.array([-half, half]))
    p = 2 * stats.t.sf(abs(r) * ((count - 2) / (1 - r**2)) ** 0.5, count - 2)
    return Estimate(rho, min(low, rho), max(high, rho), p)


def stronger_predictor(triples: np.ndarray) -> Estimate | None:
    """|Spearman(first, third)| - |Spearman(second, third)|, with a bootstrap interval."""
    if len(triples) < 10 or not np.ptp(triples, axis=0).all():
        return None
    rows = np.random.default_rng(0).integers(len(triples), size=(_RESAMPLES + 1, len(triples)))
    rows[0] = np.arange(len(triples))
    ranks = [stats.rankdata(column[rows], axis=1) for column in triples.T]
    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        first, second = (np.abs(stats.pearsonr(r, ranks[2], axis=1).statistic) for r in ranks[:2])
    lead, resampled = first[0] - second[0], first[1:] - second[1:]
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    # Repeated rows and absolute values both bias the resamples, at times past the estimate.
    return Estimate(lead, min(low, lead), max(high, lead))
