"""How well scores separate two kinds of image, with bootstrap intervals over source images."""

import numpy as np

from bitexp.threads import spans

MEASURES = ("accuracy", "balanced_accuracy", "auroc", "aupr", "tpr_at_5", "caught")
# These need no threshold.
RANKING_MEASURES = ("auroc", "aupr", "tpr_at_5")
_RESAMPLES = 1000
_WORKING_VALUES = 2**20


def weighted_measures(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``[measure, row of weights]``. A score above zero is a detection."""
    order = np.argsort(-scores, kind="stable")
    truth, scores, weights = truth[order], scores[order], weights[:, order]
    ties = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1]])
    positive = np.add.reduceat(weights * truth, ties, axis=1)
    negative = np.add.reduceat(weights * ~truth, ties, axis=1)
    hits, alarms = positive.cumsum(axis=1), negative.cumsum(axis=1)
    positives, negatives, flagged = hits[:, -1], alarms[:, -1], scores[ties] > 0
    caught, passed = positive[:, flagged].sum(axis=1), negative[:, ~flagged].sum(axis=1)
    return np.stack(
        [
            (caught + passed) / (positives + negatives),
            (caught / positives + passed / negatives) / 2,
            (negative * (hits - positive / 2)).sum(axis=1) / (positives * negatives),
            (positive * hits / np.maximum(hits + alarms, 1)).sum(axis=1) / positives,
            (hits * (20 * alarms <= negatives[:, None])).max(axis=1) / positives,
            caught / positives,
        ]
    )


def resampled_measures(
    truth: np.ndarray, scores: np.ndarray, sources: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Each measure on the images as they are, then on each resample of the sources.

    The resamples depend on the sources and the seed alone, so two detectors' can be subtracted.
    A resample that draws only one kind of image gives NaN. AUPR's are corrected for its bias.
    """
    distinct, source_of = np.unique(sources, return_inverse=True)
    rng, count = np.random.default_rng(seed), len(distinct)
    parts = [weighted_measures(truth, scores, np.ones((1, len(truth))))]
    for span in spans(_RESAMPLES, max(1, _WORKING_VALUES // len(truth))):
        times = rng.multinomial(count, np.full(count, 1 / count), span.stop - span.start)
        with np.errstate(invalid="ignore"):
            parts.append(weighted_measures(truth, scores, times[:, source_of]))
    measures = dict(zip(MEASURES, np.concatenate(parts, axis=1), strict=True))
    return measures | {"aupr": _without_bias(measures["aupr"])}


def _without_bias(aupr: np.ndarray) -> np.ndarray:
    """Moves the resamples of average precision to where the population's value is likely to be.

    Each detection counts towards its own precision, so a sample overstates the population. A
    resample repeats images, and overstates the sample by as much again. Where scores rank the kinds
    the wrong way round, that bias is larger than the resamples' whole spread.
    """
    estimate, resamples = aupr[0], aupr[1:]
    bias = np.nanmean(resamples) - estimate
    return np.r_[estimate, np.clip(resamples - 2 * max(bias, 0), 0, 1)]


def with_interval(name: str, values: np.ndarray) -> dict[str, float]:
    """The estimate and its 95% interval, from a row of ``resampled_measures`` or a difference.

    It is the percentile interval, stretched to the estimate where that lies outside it.
    """
    estimate = values[0]
    low, high = np.nanpercentile(values[1:], [2.5, 97.5])
    return {name: estimate, f"{name}_low": min(low, estimate), f"{name}_high": max(high, estimate)}
