"""The mathematics on bits, on random bits with two planted groups."""

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.manifold import spectral_embedding

import bitexp
from benchmarks.measuring import Contender, Row


def planted(rows, columns):
    rng, labels = np.random.default_rng(0), np.arange(rows) % 2
    rates = rng.integers(20, 160, (2, columns), np.uint8)
    matrix = rng.integers(0, 256, (rows, columns), np.uint8) < rates[labels]
    return matrix, bitexp.Bits.from_array(matrix), labels


def chi_square(options):
    matrix, bits, labels = planted(2600, 100_352)
    yield Row(
        "Chi-square, 2,600 x 100,352",
        100,
        Contender("", lambda: bitexp.select_bits(bits, labels, 1000)),
        [
            Contender(
                "scikit-learn",
                lambda: SelectKBest(chi2, k=1000).fit(matrix, labels).get_support(True),
            )
        ],
        np.testing.assert_array_equal,
    )


def hamming(options):
    for shape in ((5000, 1000), (200, 802_816)):
        matrix, bits, _ = planted(*shape)
        yield Row(
            f"Hamming RDM, {shape[0]:,} x {shape[1]:,}",
            25,
            Contender("", lambda bits=bits: bitexp.hamming_rdm(bits)),
            [Contender("SciPy `pdist`", lambda matrix=matrix: pdist(matrix, "hamming"))],
            lambda ours, theirs: np.testing.assert_allclose(ours, squareform(theirs)),
        )


def fiedler(options):
    _, bits, _ = planted(5000, 1000)
    similarity = 1 - bitexp.hamming_rdm(bits)

    def with_sklearn():
        return spectral_embedding(similarity, n_components=1, norm_laplacian=False, random_state=0)[
            :, 0
        ]

    yield Row(
        "Fiedler vector, 5,000 images",
        15,
        Contender("", lambda: bitexp.fiedler_partition(bits).vector),
        [Contender("scikit-learn, given the matrix", with_sklearn)],
        lambda ours, theirs: np.testing.assert_allclose(
            abs(np.corrcoef(ours, theirs)[0, 1]), 1, atol=1e-6
        ),
    )
