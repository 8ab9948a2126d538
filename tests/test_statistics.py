import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.covariance import LedoitWolf
from sklearn.feature_selection import f_classif

from bitexp.analysis.ranking import MEASURES, resampled_measures, weighted_measures, with_interval
from bitexp.detection.mahalanobis import Mahalanobis
from bitexp.measures.smearing import informative_units
from bitexp.records import Record
from bitexp.reports.claims import claims
from bitexp.reports.statistics import difference, holm, mean_interval, spearman, stronger_predictor

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(5, 40))
def test_estimates_equal_scipy(seed, count):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=count), rng.normal(0.5, 2, count + 3)
    assert mean_interval(a)[1:3] == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    assert difference(a, b)[1:3] == pytest.approx(
        stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    )
    expected, ours = stats.spearmanr(a, b[:count]), spearman(np.column_stack([a, b[:count]]))
    assert ours.low <= ours.value == pytest.approx(expected.statistic) and ours.value <= ours.high
    assert abs(ours.value) > 0.999 or ours.p == pytest.approx(expected.pvalue)


def test_holm_on_paper_and_too_few_values():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    one = np.array([1.0])
    assert mean_interval(one) is difference(one, one) is spearman(np.ones((9, 2))) is None


def test_a_correlation_within_groups_ignores_their_means():
    rng, groups = np.random.default_rng(0), np.repeat(range(5), 60)
    pairs = rng.normal(size=(300, 2)) + 3 * groups[:, None]
    assert spearman(pairs).low > 0.8
    assert spearman(pairs, groups).verdict(1) == "inconclusive"


def trial(rate, width, robustness, count=30):
    rng = np.random.default_rng([int(rate * 1000), width])
    noise = rng.normal(0, 0.01, count)
    values = robustness + noise - noise.mean()
    networks = [
        {"robustness": v, "smearing": 1 - v, "h_c": rng.random() - rate * 9, "converged": 1}
        for v in values
    ]
    networks.append({"robustness": 99, "smearing": 99, "h_c": 99, "converged": 0})
    return Record(
        params={"rate": rate, "width": width, "weight_decay": 0},
        children=[Record(metrics=m) for m in networks],
    )


def test_verdicts_follow_the_numbers():
    def verdicts(*trials):
        return {claim.name: claim.verdict for claim in claims(list(trials))}

    found = verdicts(trial(0, 20, 0.2), trial(0.05, 20, 0.2), trial(0.3, 20, 0.25))
    assert (found["gain"], found["fall"], found["width"]) == (
        "inconclusive",
        "contradicted",
        "not tested",
    )
    assert found["h_c_falls"] == found["smearing_robustness"] == found["predictor"] == "supported"
    for at_18, verdict in ((0.3, "supported"), (0.25, "inconclusive"), (0.22, "contradicted")):
        assert (
            verdicts(trial(0, 10, 0.2), trial(0, 18, at_18), trial(0, 30, 0.25))["width"] == verdict
        )
    assert verdicts(trial(0, 20, 0.2, 1), trial(0.05, 20, 0.3, 1))["gain"] == "not enough data"


@given(seeds, st.integers(4, 120), st.integers(0, 2))
def test_detection_measures_equal_scikit_learn(seed, count, decimals):
    rng, truth = np.random.default_rng(seed), np.arange(count) % 3 == 0
    scores, weights = (
        (rng.normal(size=count) + truth - 0.5).round(decimals),
        rng.integers(0, 4, count),
    )
    weights[:2] = 1
    alarms, hits, _ = metrics.roc_curve(
        truth, scores, sample_weight=weights, drop_intermediate=False
    )
    expected = [
        metrics.accuracy_score(truth, scores > 0, sample_weight=weights),
        metrics.balanced_accuracy_score(truth, scores > 0, sample_weight=weights),
        metrics.roc_auc_score(truth, scores, sample_weight=weights),
        metrics.average_precision_score(truth, scores, sample_weight=weights),
        hits[alarms <= 0.05].max(),
        metrics.recall_score(truth, scores > 0, sample_weight=weights),
    ]
    assert weighted_measures(truth, scores, weights[None])[:, 0] == pytest.approx(expected)


def test_the_bootstrap_resamples_sources_not_images():
    truth, sources = np.arange(100) % 2 == 0, np.arange(100) // 2
    # Every source has one image right and one wrong, so no resample of sources can differ.
    assert set(
        resampled_measures(truth, np.where(sources % 2, 1.0, -1.0), sources, 0)["accuracy"]
    ) == {0.5}


def interval(values):
    return tuple(with_interval("measure", values).values())


@given(seeds, st.integers(2, 40), st.sampled_from([-9, -3, 0, 2, 9]), st.booleans())
def test_every_interval_holds_its_estimate(seed, pairs, separation, twins):
    rng, truth = np.random.default_rng(seed), np.arange(2 * pairs) % 2 == 0
    sources = np.arange(2 * pairs) // (2 if twins else 1)
    scores = rng.normal(size=(2, 2 * pairs)) + np.outer([separation, 9], truth - 0.5)
    first, second = (resampled_measures(truth, each.round(1), sources, seed) for each in scores)
    for name in MEASURES:
        estimate, low, high = interval(first[name])
        assert 0 <= low <= estimate <= high <= 1
        estimate, low, high = interval(first[name] - second[name])
        assert -1 <= low <= estimate <= high <= 1


# On 30 pairs a percentile interval covers a good detector's value about 88% of the time.
@pytest.mark.parametrize(("separation", "least"), [(-6, 0.95), (-3, 0.95), (0, 0.85), (2, 0.8)])
def test_the_interval_of_aupr_covers_the_populations_value(separation, least):
    rng, truth = np.random.default_rng(0), np.arange(60) % 2 == 0
    quantiles = stats.norm.ppf((np.arange(50_000) + 0.5) / 50_000)
    population = metrics.average_precision_score(
        np.repeat([True, False], 50_000), np.r_[quantiles + separation, quantiles]
    )
    covered = []
    for seed in range(100):
        scores = rng.normal(size=60) + separation * truth
        estimate, low, high = interval(
            resampled_measures(truth, scores, np.arange(60) // 2, seed)["aupr"]
        )
        assert estimate == pytest.approx(metrics.average_precision_score(truth, scores))
        assert high - low < (0.05 if separation < 0 else 0.4)
        covered.append(low <= population <= high)
    assert np.mean(covered) >= least


@given(seeds, st.integers(10, 25), st.sampled_from([0.01, 0.3, 10]))
def test_the_interval_between_two_predictors_holds_its_estimate(seed, count, noise):
    rng = np.random.default_rng(seed)
    estimate = stronger_predictor(rng.normal(size=(count, 1)) + rng.normal(0, noise, (count, 3)))
    assert estimate.low <= estimate.value <= estimate.high


def test_mahalanobis_and_unit_selection_equal_their_references():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    latent = rng.normal(size=(60, 9)) @ rng.normal(size=(9, 9)) + rng.normal(size=(3, 9))[labels]
    means = np.stack([latent[labels == c].mean(axis=0) for c in range(3)])
    precision = LedoitWolf(assume_centered=True).fit(latent - means[labels]).precision_
    expected = cdist(latent, means, "mahalanobis", VI=precision).min(axis=1)
    np.testing.assert_allclose(Mahalanobis(latent, labels)(latent), expected, rtol=1e-6)
    assert set(informative_units(latent, labels, 4)) == set(
        np.argsort(f_classif(latent, labels)[0])[-4:]
    )
