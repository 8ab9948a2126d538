"""Fitting, calibrating and judging detectors, on staged evidence whose answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import bitexp
from bitexp.detection.calibration import fewest_images, threshold_for
from bitexp.detection.design import Design, DetectionOptions
from bitexp.detection.fitting import Detection
from bitexp.detection.results import share_with_interval
from bitexp.detection.samples import Samples


def shown(bits, latent=None, prediction=0, **arrays):
    """One version of every source image."""
    count, packed = len(bits), bitexp.Bits.from_array(bits)
    prediction = np.broadcast_to(prediction, count)
    values = {
        "bits": packed.packed,
        "latent": bits[:, :40] * 1.0 if latent is None else latent,
        "prediction": prediction,
        "confidence": np.full(count, 0.5),
        "margin": np.ones(count),
        "distance": np.ones(count),
    }
    return Samples(values | arrays, packed.size)


def detect(clean, attacks, *, noise=None, harmless=None, labels=None, every=5, k=100, **options):
    rows, harmless = np.arange(len(clean["latent"])), harmless or {}
    attacks = attacks if isinstance(attacks, dict) else {"attack": attacks}
    covered = dict.fromkeys(attacks, rows >= 0)
    design = Design(
        rows % 4 if labels is None else labels,
        list(map(str, rows)),
        rows % every == every - 1,
        rows < 0,
        covered,
        covered,
        list(harmless),
        DetectionOptions(**options),
    )

    def load(version, wanted):
        kinds = [{"": clean}, attacks, dict.fromkeys(attacks, noise or clean), harmless]
        return kinds[version.kind][version.name].take(wanted)

    return Detection(design, load).records([k])[0]


@pytest.fixture(scope="module")
def real_bits(cnn, pixels):
    return bitexp.extract_bits(cnn, pixels[:3000], "capped")["capped"].to_array()


def test_clean_against_clean_scores_chance_unless_the_selection_leaks(real_bits, digits):
    first, second = shown(real_bits[:1500]), shown(real_bits[1500:], prediction=1)
    honest, leaking = (
        detect(first, second, labels=digits[1][:1500], selection=s) for s in ("shared", "separate")
    )
    assert honest.metrics["svm_auroc_low"] < 0.5 < honest.metrics["svm_auroc_high"]
    assert leaking.metrics["svm_auroc"] > 0.9
    assert leaking.tags["bitexp.leaking"] and not leaking.group("detector")


def test_permuted_labels_score_chance(real_bits):
    def auroc(clean, attacked):
        return detect(shown(clean), shown(attacked, prediction=1)).metrics["svm_auroc"]

    rng = np.random.default_rng(0)
    clean, attacked = real_bits[:1500], real_bits[:1500] | (rng.random((1500, 1152)) < 0.1)
    swap = rng.random((1500, 1)) < 0.5
    assert auroc(clean, attacked) > 0.95
    swapped = auroc(np.where(swap, attacked, clean), np.where(swap, clean, attacked))
    assert swapped == pytest.approx(0.5, abs=0.08)


def test_nothing_from_the_test_side_reaches_fitting_or_the_threshold(real_bits):
    def fitted(flipped):
        clean, attacked = real_bits[:300] ^ flipped, real_bits[300:600] ^ flipped
        options = {"negatives": "clean+noise", "false_positive_rate": 0.05}
        record = detect(shown(clean), shown(attacked, prediction=1), noise=shown(~clean), **options)
        return record.group("detector")

    np.testing.assert_equal(fitted(False), fitted((np.arange(300) % 5 == 4)[:, None]))


def test_noise_and_harmless_changes_as_negatives_teach_the_detector_to_pass_them(real_bits):
    clean = real_bits[:300]
    noise, attacked = clean.copy(), clean.copy()
    noise[:, :600], attacked[:, :620] = True, True

    def flagged(negatives):
        others = {"noise": shown(noise), "harmless": {"blur": shown(noise)}}
        record = detect(shown(clean), shown(attacked, prediction=1), negatives=negatives, **others)
        return record.metrics["noise_flagged"], record.metrics["blur_flagged"]

    assert min(flagged("clean")) > 0.9
    assert max(flagged("clean+noise") + flagged("clean+harmless")) < 0.1


def planted(in_bits, in_latent):
    """A detection on 100 images, of which every second is a test image.

    The attack fools the model on the first 80. It leaves a trace in the bits and in the embedding
    of so many rows, lowers the confidence of the first 60, and raises that of the rest. It halves
    the margin of the first 20, and shows under squeezing in the first 70.
    """
    rows = np.arange(100)

    def version(bits, latent, **arrays):
        values = np.c_[rows < bits, rows >= 0], np.c_[8.0 * (rows < latent), rows // 2 % 2 - 0.5]
        return shown(*values, logit_shifts=np.zeros((100, 4)), **arrays)

    attacked = version(
        in_bits,
        in_latent,
        prediction=1 * (rows < 80),
        confidence=np.where(rows < 60, 0.2, 0.9),
        margin=np.where(rows < 20, 0.5, 1),
        squeezing=1.0 * (rows < 70),
    )
    return detect(version(0, 0, squeezing=0.0 * rows), attacked, labels=0 * rows, every=2, k=2)


def test_evasion_rate_and_the_baselines_aurocs_worked_out_on_paper():
    found = planted(60, 40).metrics
    # Of 50 attempts on test images 40 fool the model: 30 show in the bits, 20 in the embedding.
    assert found["attack_success"] == 0.8 and found["test_pairs"] == 40
    assert found["evasion_rate"] == (40 - 30) / 50 and found["svm_caught"] == 30 / 40
    assert found["svm_auroc"] == (30 + 10 / 2) / 40 and found["svm_accuracy"] == (30 + 40) / 80
    assert found["latent_auroc"] == found["mahalanobis_auroc"] == (20 + 20 / 2) / 40
    assert found["softmax_auroc"] == 30 / 40
    assert found["margin_auroc"] == (10 + 30 / 2) / 40
    assert found["squeezing_auroc"] == (35 + 5 / 2) / 40
    assert found["bits_minus_latent_auroc"] == 0.125


@pytest.mark.parametrize(
    ("in_bits", "in_latent", "latent", "squeezing"),
    [
        (80, 20, "bits better", "bits better"),
        (20, 80, "latent better", "squeezing better"),
        (68, 66, "inconclusive", "inconclusive"),
    ],
)
def test_the_verdicts_follow_the_planted_truth(in_bits, in_latent, latent, squeezing):
    tags = planted(in_bits, in_latent).tags
    assert (tags["bitexp.verdict"], tags["bitexp.verdict.squeezing"]) == (latent, squeezing)


def test_an_attack_that_is_left_out_is_missed_if_its_trace_is_its_own():
    clean = np.random.default_rng(0).random((400, 30)) < 0.5
    clean[:, :2] = False
    traces = {"a 2/255": 0, "a 8/255": 0, "b": 1}
    attacks = {
        name: shown(clean | (np.arange(30) == bit), prediction=1) for name, bit in traces.items()
    }
    record = detect(shown(clean), attacks, k=30, false_positive_rate=0.05, leaves_out=True)
    caught = {
        (row["images"], row["left_out"]): row["flagged"]
        for row in record.tables["flagged"]
        if row["method"] == "svm" and row["is_attack"]
    }
    assert all(caught[name, False] == 1 and caught[name, True] < 0.3 for name in traces)


def test_false_alarms_on_classes_that_are_held_out():
    labels = np.arange(600) // 5 % 10
    # Each class has a bit of its own, which every attack clears: a new class looks attacked.
    clean, noise = np.eye(10, dtype=bool)[labels], np.random.default_rng(0).random((600, 5)) < 0.5
    attacked = shown(np.c_[clean & False, noise], prediction=1)
    found = detect(shown(np.c_[clean, noise]), attacked, labels=labels, k=15).metrics
    assert found["clean_flagged"] == 0 and found["unseen_classes_flagged"] == 1


@pytest.mark.parametrize(("rate", "count"), [(0.05, 19), (0.05, 50), (0.01, 99), (0.3, 7)])
def test_a_threshold_keeps_its_rate_and_wastes_under_one_image(rate, count):
    draws = np.random.default_rng(0).random((4000, count))
    # For uniform scores, the share of new ones above a threshold is one minus the threshold.
    achieved = np.mean([1 - threshold_for(scores, rate) for scores in draws])
    assert rate - 1 / (count + 1) < achieved < rate + 0.004
    with pytest.raises(bitexp.InputError, match=f"needs {fewest_images(rate)} clean images"):
        threshold_for(draws[0, : fewest_images(rate) - 1], rate)


@given(st.integers(0, 40), st.integers(0, 40))
def test_intervals_of_shares_equal_scipys(hits, misses):
    events = np.arange(hits + misses + 1) < hits
    expected = binomtest(hits, len(events)).proportion_ci()
    _, low, high = share_with_interval("", events).values()
    assert (low, high) == pytest.approx(tuple(expected))
