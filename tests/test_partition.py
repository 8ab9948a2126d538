from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import SpectralClustering
from sklearn.linear_model import RidgeClassifier

from bitexp import Bits, InputError, fiedler_partition, hamming_rdm
from bitexp.analysis.partition import matched_hits, partition_metrics, partition_records
from bitexp.bits.fiedler import LAPLACIANS
from bitexp.bits.probe import probe_predictions
from bitexp.bits.products import sum_over_bits, sum_over_images
from bitexp.records import NOT_ENOUGH_DATA


def planted(sizes, columns=300, contrast=0.3, seed=0):
    """Sparse bits, so that images differ in degree, and their groups."""
    rng, groups = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    rates = 0.1 + contrast * rng.random((len(sizes), columns)) ** 2
    return rng.random((len(groups), columns)) < rates[groups], groups


def record_of(matrix, groups, is_test=None, **options):
    is_test = np.arange(len(groups)) % 2 == 0 if is_test is None else is_test
    bits = Bits.from_array(matrix)
    return partition_records(bits, groups, is_test, [bits.size], 0, **options)[0]


def test_products_equal_matrix_products_across_every_block():
    rng = np.random.default_rng(0)
    matrix = rng.random((4500, 2100)) < 0.3
    bits, signs = Bits.from_array(matrix), 2.0 * matrix - 1
    by_image, by_bit = rng.normal(size=4500), rng.normal(size=2100)
    np.testing.assert_allclose(sum_over_images(bits, by_image), by_image @ signs, atol=1e-10)
    np.testing.assert_allclose(sum_over_bits(bits, by_bit), signs @ by_bit, atol=1e-10)


@pytest.mark.parametrize(
    ("sizes", "contrast"), [([9, 20], 0.5), ([200, 250], 0.3), ([210, 210], 0), ([90] * 5, 0.5)]
)
def test_normalised_vectors_solve_the_generalised_eigenproblem(sizes, contrast):
    matrix, count = planted(sizes, contrast=contrast)[0], len(sizes)
    similarity = 1 - squareform(pdist(matrix, "hamming"))
    degrees = np.diag(similarity.sum(axis=1))
    values, vectors = eigh(degrees - similarity, degrees)
    expected = vectors[:, 1:count] / np.linalg.norm(vectors[:, 1:count], axis=0)
    partition = fiedler_partition(matrix, count)
    np.testing.assert_allclose(partition.eigenvalues, values[1:count], rtol=1e-9)
    np.testing.assert_allclose(np.abs((partition.vectors * expected).sum(axis=0)), 1, atol=1e-7)
    assert partition.gap == pytest.approx(1 - values[count - 1] / values[count], abs=1e-8)


def test_real_digits_split_as_well_as_by_spectral_clustering(digits):
    ink, labels = digits[0].reshape(-1, 784) > 127, digits[1]
    rng, hits = np.random.default_rng(0), []
    # The two differ by about 0.03 either way on one draw, so the mean needs many.
    for count in 7 * (3, 4, 6, 8, 10):
        classes = rng.choice(10, count, replace=False)
        rows = np.concatenate([rng.choice(np.flatnonzero(labels == c), 30, False) for c in classes])
        bits, groups = Bits.from_array(ink[rows]), np.repeat(range(count), 30)
        reference = SpectralClustering(count, affinity="precomputed", random_state=0)
        found = [fiedler_partition(bits, count, laplacian).labels for laplacian in LAPLACIANS]
        found.append(reference.fit_predict(1 - hamming_rdm(bits)))
        hits.append([matched_hits(each, groups, count).sum() / len(rows) for each in found])
    normalised, unnormalised, scikit_learn = np.mean(hits, axis=0)
    assert normalised > scikit_learn - 0.02 and normalised > unnormalised + 0.1


def test_small_groups_beside_a_large_one_are_found_the_same_way_every_time():
    matrix, groups = planted([1500, 40, 40], columns=600, contrast=0.9)
    first, second = (fiedler_partition(matrix, 3).labels for _ in range(2))
    assert np.array_equal(first, second)
    assert matched_hits(first, groups, 3).tolist() == [1500, 40, 40]


@pytest.mark.parametrize("laplacian", LAPLACIANS)
@pytest.mark.parametrize("size", [10, 140])
def test_a_ready_rdm_splits_as_its_bits_do(size, laplacian):
    matrix, _ = planted([size] * 3, contrast=0.8)
    rdm, expected = hamming_rdm(matrix), fiedler_partition(matrix, 3, laplacian)
    for found in (
        fiedler_partition(rdm, 3, laplacian),
        fiedler_partition(rdm=torch.from_numpy(rdm), groups=3, laplacian=laplacian),
    ):
        np.testing.assert_allclose(found.vectors, expected.vectors, atol=1e-6)
        assert matched_hits(found.labels, expected.labels, 3).sum() == 3 * size
    assert np.array_equal(rdm, hamming_rdm(matrix))


def test_distances_above_one_are_scaled_and_rounding_is_forgiven():
    points = torch.from_numpy(planted([20, 20], contrast=0.8)[0]) * 1.1
    exact = squareform(pdist(points))
    expected = fiedler_partition(exact / exact.max()).vector
    np.testing.assert_allclose(fiedler_partition(exact).vector, expected, atol=1e-12)
    rounded = torch.cdist(points, points)
    np.testing.assert_allclose(fiedler_partition(rounded).vector, expected, atol=1e-4)


def test_a_square_of_zeros_and_ones_is_bits_unless_it_is_named_an_rdm():
    apart = np.kron(1 - np.eye(3), np.ones((2, 2)))
    assert not fiedler_partition(apart, 3).disconnected
    assert fiedler_partition(rdm=apart, groups=3).disconnected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rdm": [0.1, 0.2, 0.3]}, "squareform"),
        ({"rdm": np.zeros((3, 4))}, "square"),
        ({"rdm": [[0, 0.2], [0.3, 0]]}, "symmetric"),
        ({"rdm": [[1, 0.2], [0.2, 1]]}, "zero diagonal"),
        ({"rdm": [[0, -0.2], [-0.2, 0]]}, "negative"),
        ({"rdm": [[0, np.nan], [np.nan, 0]]}, "NaN"),
        ({"rdm": [["0", "1"], ["1", "0"]]}, "real numbers"),
        ({"rdm": Bits.zeros(3, 3)}, "first argument"),
        ({"bits": [[0, 0.2], [0.3, 0]]}, "neither bits.*symmetric"),
        ({"bits": np.full((3, 4), 0.5)}, "0 or 1"),
        ({"bits": np.eye(3), "rdm": np.eye(3)}, "either"),
        ({}, "either"),
        ({"bits": np.eye(3), "groups": 2.5}, "into 2.5 groups"),
        ({"bits": np.eye(3), "laplacian": "normalized"}, "did you mean 'normalised'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        fiedler_partition(**arguments)


@given(
    st.integers(0, 2**16),
    st.lists(st.sampled_from([3, 30, 600]), min_size=2, max_size=4),
    st.sampled_from([7, 64, 150]),
)
def test_the_probe_equals_scikit_learns_ridge_classifier(seed, sizes, columns):
    train, groups = planted(sizes, columns, seed=seed)
    test = np.random.default_rng(seed).random((200, columns)) < 0.3
    reference = RidgeClassifier(alpha=columns / 4).fit(train * 1.0, 2 * groups)
    predicted = probe_predictions(Bits.from_array(train), 2 * groups, Bits.from_array(test))
    assert np.array_equal(predicted, reference.predict(test * 1.0))


def test_a_sound_record_has_every_metric_and_no_note():
    matrix, groups = planted([20, 30, 40, 20], contrast=0.8)
    record = record_of(matrix, groups)
    assert set(record.metrics) == set(partition_metrics(4)) and not record.notes
    assert record.metrics["probe_accuracy"] == record.metrics["fiedler_accuracy"] == 1
    assert np.array_equal(record.arrays["assigned"], groups[::2])


def test_lopsided_clusters_that_miss_what_the_probe_finds_are_flagged():
    matrix, groups = planted([40] * 4, contrast=0.6)
    matrix[[0, 1, 50, 51]] = np.random.default_rng(0).random((4, 300)) < 0.5
    record = record_of(matrix, groups, laplacian="unnormalised")
    assert record.metrics["probe_accuracy"] > 0.9 > record.metrics["fiedler_accuracy"]
    assert record.metrics["fiedler_flagged"] == record.metrics["fiedler_train_flagged"] == 1
    assert all("lopsided" in note and "unnormalised" in note for note in record.notes)
    right = record.arrays["assigned"] == record.arrays["groups"]
    assert right.mean() == record.metrics["fiedler_accuracy"]
    assert not record_of(matrix, groups).notes


@pytest.mark.parametrize("sizes", [[40] * 4, [140, 20]])
def test_bits_that_do_not_separate_are_not_blamed_on_the_partition(sizes):
    record = record_of(*planted(sizes, contrast=0), laplacian="unnormalised")
    assert record.metrics["fiedler_flagged"] == 0 and not record.notes


@pytest.mark.parametrize("tested", [1, 3, 10, 19])
def test_accuracies_are_withheld_below_two_images_a_group(tested):
    matrix, groups = planted([5] * 10, contrast=0.8)
    is_test = np.isin(np.arange(50), np.r_[0:50:5, 1:50:5][:tested])
    record = record_of(matrix, groups, is_test)
    assert all("train" in name for name in record.metrics if "accuracy" in name)
    assert "fiedler_train_accuracy" in record.metrics
    assert record.notes[-1].startswith(NOT_ENOUGH_DATA)
    for name in ("clusters", "assigned", "groups", "fiedler_vector"):
        assert record.arrays[name].shape == (tested,)


@pytest.mark.parametrize("sizes", [[2, 2], [3, 3], [4, 4], [2, 2, 2], [2, 5], [1, 3]])
def test_a_note_says_when_chance_too_would_split_perfectly(sizes):
    matrix, groups = planted([2 * size for size in sizes], contrast=0.9)
    orders = set(permutations(groups[::2]))
    luck = np.mean([len(set(zip(o, groups[::2], strict=True))) == len(sizes) for o in orders])
    notes = [note for note in record_of(matrix, groups).notes if "perfect split" in note]
    assert len(notes) == (2 if luck > 0.05 else 0)
    assert all(f"{luck:.0%}" in note for note in notes)


@pytest.mark.parametrize("laplacian", LAPLACIANS)
def test_a_collapsed_network_is_named_and_scores_chance(laplacian):
    record = record_of(np.tile([0, 1, 1], (80, 1)), np.repeat(range(4), 20), laplacian=laplacian)
    assert record.metrics["fiedler_flagged"] == 1 and "collapsed" in record.notes[-1]
    assert record.metrics["fiedler_accuracy"] == record.metrics["probe_accuracy"] == 0.25
