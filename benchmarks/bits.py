"""The mathematics on bits, on random bits with two planted groups."""

from functools import partial

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.manifold import spectral_embedding

import bitexp
from benchmarks.float_cka import alignments, float_gram
from benchmarks.measuring import Contender, Row
from bitexp.bits.similarity import alignment, centred_gram

RESNET_50_LAYERS = 4 * [802_816] + 4 * [401_408] + 6 * [200_704] + 3 * [100_352]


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

    def ours(laplacian):
        return bitexp.fiedler_partition(bits, laplacian=laplacian).vector

    def with_sklearn(laplacian):
        normalised = laplacian == "normalised"
        return spectral_embedding(
            similarity, n_components=1, norm_laplacian=normalised, random_state=0
        )[:, 0]

    for laplacian in ("normalised", "unnormalised"):
        yield Row(
            f"Fiedler vector, 5,000 images, {laplacian}",
            15,
            Contender("", partial(ours, laplacian)),
            [Contender("scikit-learn, given the matrix", partial(with_sklearn, laplacian))],
            lambda ours, theirs: np.testing.assert_allclose(
                abs(np.corrcoef(ours, theirs)[0, 1]), 1, atol=1e-6
            ),
        )


def cka(options, images=1000):
    """Both sides hold one layer at a time, and neither pays for extracting it.

    Each fills a buffer the size of the widest layer once, and every layer is a different window of
    that buffer.
    """
    source = planted(images + 1, max(RESNET_50_LAYERS))[1].packed.ravel()

    def layers(buffer, values_an_item, network):
        for position, size in enumerate(RESNET_50_LAYERS):
            start, width = 512 * (2 * position + network) // values_an_item, size // values_an_item
            yield buffer[start : start + images * width].reshape(images, width)

    def from_bits():
        buffer = source.copy()
        grams = (
            (centred_gram(bitexp.Bits(rows, 8 * rows.shape[1])) for rows in layers(buffer, 8, each))
            for each in (0, 1)
        )
        return alignment(*grams)

    def from_floats():
        bits_of_byte = (np.arange(256)[:, None] >> np.arange(8)) & 1
        buffer = bits_of_byte.astype(np.float32)[source].ravel()
        return alignments(*(map(float_gram, layers(buffer, 1, each)) for each in (0, 1)))

    yield Row(
        f"CKA of two ResNet-50s' 17 layers, {images:,} images",
        10,
        Contender("", from_bits),
        [Contender("float32 Gram matrices by BLAS", from_floats)],
        partial(np.testing.assert_allclose, atol=1e-9),
        most_repeats=1,
    )
