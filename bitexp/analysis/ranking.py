"""How well scores separate two kinds of image, with bootstrap intervals over source images."""

import numpy as np

from bitexp.threads import spans

MEASURES = ("accuracy", "balanced_accuracy", "auroc", "aupr", "tpr_at_5")
_RESAMPLES = 1000
_WORKING_VALUES = 2**20


def weighted_measures(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``[measure, row of weights]``. A score above zero is a detection."""
    order = np.argsort(-scores, kind="stable")
    truth, scores, weights = truth[order], scores[order], weights[:, order]
    ties = np.flatnonzero(np.r_[True, np.diff(scores) != 0])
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
        ]
    )


def resampled_measures(
    truth: np.ndarray, scores: np.ndarray, sources: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Each measure on the images as they are, then on each resample of the sources.

    The resamples depend on the sources and the seed alone, so two detectors' can be subtracted.
    """
    distinct, source_of = np.unique(sources, return_inverse=True)
    rng, count = np.random.default_rng(seed), len(distinct)
    parts = [weighted_measures(truth, scores, np.ones((1, len(truth))))]
    for span in spans(_RESAMPLES, max(1, _WORKING_VALUES // len(truth))):
        times = rng.multinomial(count, np.full(count, 1 / count), span.stop - span.start)
        parts.append(weighted_measures(truth, scores, times[:, source_of]))
    return dict(zip(MEASURES, np.concatenate(parts, axis=1), strict=True))


def with_interval(name: str, values: np.ndarray) -> dict[str, float]:
    """The estimate and its 95% percentile interval, from a row of ``resampled_measures``."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return {name: values[0], f"{name}_low": low, f"{name}_high": high}
