import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitexp import Bits, InputError, layer_similarity
from bitexp.bits.similarity import alignment, centred_gram


def network(seed, images, sizes):
    """Layers that all depend on the same few factors of each image."""
    factors = np.random.default_rng(0).normal(size=(images, 4))
    rng = np.random.default_rng(seed)
    return {
        f"layer{position}": Bits.from_array(
            factors @ rng.normal(size=(4, size)) > rng.normal(size=(images, size))
        )
        for position, size in enumerate(sizes)
    }


def plain_hsic(x, y):
    return np.sum(((x - x.mean(axis=0)).T @ (y - y.mean(axis=0))) ** 2)


def unbiased_hsic(x, y):
    """Song et al. (2012), without the constant factor."""
    n = len(x)
    first, second = (values @ values.T * (1 - np.eye(n)) for values in (x, y))
    product = first @ second
    return (
        np.trace(product)
        + first.sum() * second.sum() / ((n - 1) * (n - 2))
        - 2 * product.sum() / (n - 2)
    )


@given(st.integers(0, 2**16), st.integers(8, 150), st.booleans())
def test_similarity_equals_cka_in_float64(seed, images, unbiased):
    a, b = network(seed, images, [300, 65]), network(seed + 1, images, [64, 20, 130])
    hsic = unbiased_hsic if unbiased else plain_hsic
    rows, columns = ([bits.to_array() * 1.0 for bits in each.values()] for each in (a, b))
    expected = [[hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)) for y in columns] for x in rows]
    table = layer_similarity(a, b, unbiased=unbiased)
    assert (list(table.index), list(table.columns)) == (list(a), list(b))
    np.testing.assert_allclose(table, expected, atol=1e-10)


def test_the_two_steps_give_the_same_table_and_a_layer_matches_itself():
    layers = network(0, 30, [100, 200])
    grams = [centred_gram(bits) for bits in layers.values()]
    table = layer_similarity(layers, layers)
    assert grams[0].shape == (30 * 31 // 2,)
    assert np.array_equal(alignment(iter(grams), iter(grams)), table)
    assert np.diag(table) == pytest.approx(1) and table.to_numpy().max() <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_constant_layer_gives_nan_in_its_own_row_alone(unbiased):
    layers = network(0, 12, [50])
    constant = Bits.from_array(np.tile([0, 1, 1], (12, 1)))
    table = layer_similarity(layers | {"constant": constant}, layers, unbiased=unbiased)
    assert table["layer0"].isna().tolist() == [False, True]


def test_unbiased_cka_does_not_turn_rounding_into_a_result():
    equidistant = {"one bit each": np.eye(13)}
    assert layer_similarity(equidistant, equidistant, unbiased=True).isna().all(axis=None)


def test_unrelated_wide_layers_are_alike_only_to_the_biased_form():
    a, b = ({"noise": np.random.default_rng(seed).random((40, 5000)) < 0.5} for seed in (0, 1))
    assert layer_similarity(a, b).iloc[0, 0] > 0.95
    assert abs(layer_similarity(a, b, unbiased=True).iloc[0, 0]) < 0.15


def test_what_cannot_be_compared_is_refused():
    ten, three = network(0, 10, [9]), network(0, 3, [9])
    with pytest.raises(InputError, match=r"different numbers of images \(10, 3\)"):
        layer_similarity(ten, three)
    with pytest.raises(InputError, match="at least 4 images"):
        layer_similarity(three, three, unbiased=True)
    with pytest.raises(InputError, match="bits_b must map layer names"):
        layer_similarity(ten, ten["layer0"])
    with pytest.raises(InputError, match="bits_a holds no layers"):
        layer_similarity({}, ten)
    with pytest.raises(InputError, match="the same images"):
        alignment([centred_gram(ten["layer0"])], [centred_gram(three["layer0"])])
