import tracemalloc

import numpy as np
import pytest
import rsatoolbox
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from bitexp import BitDetector, Bits, InputError, fiedler_partition, hamming_rdm, select_bits
from bitexp.analysis.partition import matched_hits, partition_records
from bitexp.bits.fiedler import LAPLACIANS
from bitexp.bits.rdm import compare_rdms

seeds = st.integers(0, 2**16)


def random_bits(seed, rows, columns):
    rng = np.random.default_rng(seed)
    return rng.random((rows, columns)) < rng.random(columns) ** 3


def clustered(rows, columns, groups, flips=0.2, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % groups
    return (rng.random((groups, columns)) < 0.5)[labels] ^ (
        rng.random((rows, columns)) < flips
    ), labels


@given(seeds, st.integers(1, 9), st.integers(1, 200))
def test_packing_round_trips_and_takes_columns(seed, rows, columns):
    matrix = random_bits(seed, rows, columns)
    bits, wanted = Bits.from_array(matrix), np.random.default_rng(seed).integers(columns, size=11)
    assert np.array_equal(bits.to_array(), matrix)
    assert np.array_equal(bits.take(wanted).to_array(), matrix[:, wanted])
    assert np.array_equal(bits[::2].to_array(), matrix[::2])


@given(
    st.tuples(*[st.integers(1, 13)] * 4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.booleans(),
)
def test_activations_count_in_channel_row_column_order(shape, dtype, channels_last):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).round().to(dtype)
    laid_out = values.contiguous(memory_format=torch.channels_last) if channels_last else values
    expected = Bits.from_array((values > 0).flatten(1))
    assert np.array_equal(Bits.from_activations(laid_out).packed, expected.packed)


@pytest.mark.parametrize("matrix", [np.ones(3), [[0.5, 1]], np.ones((2, 0))])
def test_anything_but_a_matrix_of_bits_is_refused(matrix):
    with pytest.raises(InputError):
        Bits.from_array(matrix)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    seeds,
    st.integers(6, 700),
    st.sampled_from([5, 64, 300, 17_000]),
    st.integers(2, 6),
    st.floats(0, 1),
)
def test_selection_equals_select_k_best_ties_included(seed, rows, columns, classes, share):
    matrix, k = random_bits(seed, rows, columns), max(1, int(share * columns))
    labels = np.r_[:classes, np.random.default_rng(seed).integers(classes, size=rows - classes)]
    expected = SelectKBest(chi2, k=k).fit(matrix.astype(float), labels).get_support(indices=True)
    assert np.array_equal(select_bits(Bits.from_array(matrix), labels, k), expected)


def test_k_above_the_size_names_the_range():
    with pytest.raises(InputError, match="1 to 4"):
        select_bits(np.eye(4), [0, 0, 1, 1], 5)


@given(seeds, st.integers(2, 300), st.integers(1, 2500))
def test_rdm_equals_scipy(seed, rows, columns):
    matrix = random_bits(seed, rows, columns)
    np.testing.assert_allclose(
        hamming_rdm(matrix), squareform(pdist(matrix, "hamming")), atol=1e-15
    )


def test_rdm_of_long_rows_that_are_not_contiguous_equals_scipy():
    matrix = random_bits(0, 134, 70_001)
    expected = squareform(pdist(matrix[::2], "hamming"))
    assert np.array_equal(hamming_rdm(Bits.from_array(matrix)[::2]), expected)


def test_rdm_comparison_equals_rsatoolbox():
    first, second = (hamming_rdm(clustered(24, 90, 3, seed=seed)[0]) for seed in (1, 2))
    rdms = [rsatoolbox.rdm.RDMs(rdm[None]) for rdm in (first, second)]
    ours = compare_rdms(first, second)
    for name, method in (("pearson", "corr"), ("spearman", "spearman"), ("cka", "cosine_cov")):
        assert ours[name] == pytest.approx(rsatoolbox.rdm.compare(*rdms, method)[0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("rows", "groups", "flips"), [(30, 2, 0.3), (700, 2, 0.3), (600, 2, 0.5), (600, 3, 0.3)]
)
def test_fiedler_vector_equals_a_dense_eigensolver(rows, groups, flips):
    matrix, _ = clustered(rows, 333, groups, flips)
    similarity = 1 - squareform(pdist(matrix, "hamming"))
    values, vectors = np.linalg.eigh(np.diag(similarity.sum(axis=1)) - similarity)
    partition = fiedler_partition(matrix, groups, laplacian="unnormalised")
    np.testing.assert_allclose(partition.eigenvalues, values[1:groups], rtol=1e-9)
    assert abs(partition.vector @ vectors[:, 1]) == pytest.approx(1, abs=1e-7)
    assert partition.gap == pytest.approx(1 - values[groups - 1] / values[groups], abs=1e-8)
    assert partition.vector.max() >= -partition.vector.min()


@pytest.mark.parametrize("laplacian", LAPLACIANS)
@pytest.mark.parametrize("groups", [2, 3, 4, 7])
def test_partition_recovers_planted_groups(groups, laplacian):
    matrix, labels = clustered(20 * groups, 500, groups, 0.1)
    assert matched_hits(
        fiedler_partition(matrix, groups, laplacian).labels, labels, groups
    ).sum() == len(labels)


@pytest.mark.parametrize("laplacian", LAPLACIANS)
@pytest.mark.parametrize("rows", [10, 500])
def test_identical_images_and_disconnected_graphs_are_flagged(rows, laplacian):
    assert fiedler_partition(np.ones((rows, 40)), 2, laplacian).degenerate
    assert fiedler_partition(np.ones((rows, 40)), 3, laplacian).degenerate
    opposite = fiedler_partition(np.repeat([[0] * 40, [1] * 40], rows // 2, axis=0), 2, laplacian)
    assert opposite.disconnected and not opposite.degenerate
    groups = np.arange(rows) % 2
    (record,) = partition_records(
        Bits.from_array(np.ones((rows, 40))), groups, np.arange(rows) < 4, [5], 0
    )
    assert record.metrics["fiedler_flagged"] == 1 and "arbitrary" in record.notes[0]


@pytest.mark.parametrize("groups", [2, 8])
def test_a_large_partition_needs_no_square_matrix(groups):
    matrix, labels = clustered(50_000, 256, groups, 0.1)
    bits = Bits.from_array(matrix)
    fiedler_partition(bits[:500])
    tracemalloc.start()
    found = fiedler_partition(bits, groups).labels
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert matched_hits(found, labels, groups).sum() == 50_000 and peak < 50e6


def test_partition_selects_on_the_training_side_and_reports_chance():
    matrix, labels = clustered(80, 200, 4)
    is_test, scrambled = np.arange(80) >= 48, matrix.copy()
    scrambled[is_test] = random_bits(0, 32, 200)
    real, other = (
        partition_records(Bits.from_array(m), labels, is_test, [60], 0)[0]
        for m in (matrix, scrambled)
    )
    assert np.array_equal(real.arrays["selected_bits"], other.arrays["selected_bits"])
    assert 0.25 < real.metrics["fiedler_chance_accuracy"] < 0.5 < real.metrics["fiedler_accuracy"]
    assert "fiedler_sign_accuracy" in real.metrics


def test_detector_equals_scikit_learns_pipeline_and_survives_saving():
    matrix, labels = clustered(120, 300, 2, 0.42)
    reference = make_pipeline(SelectKBest(chi2, k=40), LinearSVC(random_state=0)).fit(
        matrix * 1.0, labels
    )
    saved = BitDetector(k=40).fit(Bits.from_array(matrix), labels).to_arrays()
    scores = BitDetector.from_arrays(saved).decision_function(matrix)
    np.testing.assert_allclose(scores, reference.decision_function(matrix * 1.0), atol=1e-8)


@pytest.mark.filterwarnings("ignore")
def test_detector_passes_the_estimator_checks():
    results = check_estimator(BitDetector(k=3), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(r["status"] == "passed" for r in results) > 40


def test_detector_cross_validates_on_bits_and_in_a_pipeline():
    matrix, labels = clustered(100, 200, 2)
    assert cross_val_score(BitDetector(20), Bits.from_array(matrix), labels).min() > 0.9
    assert (
        cross_val_score(
            make_pipeline(StandardScaler(), BitDetector(20)), matrix + 3.0, labels
        ).min()
        > 0.9
    )
