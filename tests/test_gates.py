"""Bits of gates other than ReLU, and where each bit lies."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import bitexp
from bitexp.bits.layout import Layout
from bitexp.models.stack.network import as_module


class Written(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


GATES = {
    **{kind.__name__: kind() for kind in (nn.GELU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus)},
    **{k.__name__: k(inplace=True) for k in (nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.ELU, nn.SELU)},
    "PReLU whose outputs are all positive": nn.PReLU(init=-0.5),
    "quick GELU": Written(lambda x: x * torch.sigmoid(1.702 * x)),
    "GELU by erf": Written(lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2),
    "Mish by hand": Written(lambda x: x * torch.tanh(functional.softplus(x))),
}


@pytest.mark.parametrize("name", GATES)
def test_a_bit_is_the_sign_of_the_gates_input(name):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(9, 70), GATES[name], nn.Linear(70, 3)), torch.randn(20, 9)
    found = bitexp.extract_bits(model, rows)
    assert list(found) == ["1"] and np.array_equal(found["1"], model[0](rows) > 0)


@pytest.mark.parametrize(
    "gated", [nn.GLU(), Written(lambda x: x[:, :35] * functional.silu(x[:, 35:]))]
)
def test_a_gated_unit_gives_the_bits_of_its_gate(gated):
    model, rows = nn.Sequential(nn.Linear(9, 70), gated, nn.Linear(35, 3)), torch.randn(20, 9)
    (bits,) = bitexp.extract_bits(model, rows).values()
    assert np.array_equal(bits, model[0](rows)[:, 35:] > 0)


def test_a_relu_networks_numbers_ignore_a_squashed_output():
    model = nn.Sequential(nn.Linear(9, 8), nn.ReLU(), nn.Linear(8, 3), nn.Tanh())
    assert list(bitexp.extract_bits(model, torch.randn(4, 9))) == ["1"]
    assert bitexp.extract_bits(model, torch.randn(4, 9), ".3")["3"].size == 3


def test_the_dropout_papers_network_works_in_every_measure_and_sweep(
    client, photos, pixels, digits
):
    from support import fitted

    def network():
        return nn.Sequential(nn.Linear(784, 20), nn.Tanh(), nn.Linear(20, 10), nn.Tanh())

    rows = pixels.flatten(1)
    model = as_module(fitted(network, rows, digits[1]).state_dict(), "tanh")
    assert np.array_equal(
        bitexp.extract_bits(model, rows[:99], "last")["1"], model[0](rows[:99]) > 0
    )
    record = bitexp.analyse_model(model, rows[:200], digits[1][:200], epsilons=[0.3], class_pairs=3)
    assert {"robustness", "svm_auroc", "smearing", "h_c"} <= set(record.metrics)
    assert record.metrics["fiedler_accuracy"] > 0.8
    table = bitexp.fiedler_sweep(
        model=model, data=photos, mean=0, std=1, size=28, groups="tench,52", quiet=True
    ).table
    assert table["fiedler_accuracy"].tolist() == [1] and "fewer than k" in table["notes"][0]


@given(st.lists(st.integers(1, 5), min_size=3, max_size=3), st.booleans())
def test_a_maps_bits_are_located_as_numpy_unravels_them(shape, channels_last):
    layout = Layout.of(tuple(shape), channels_last=channels_last)
    expected = np.stack(np.unravel_index(np.arange(layout.size), shape), axis=1)
    expected = expected[:, [2, 0, 1]] if channels_last else expected
    assert np.array_equal(layout.locate(np.arange(layout.size)), expected)


class Patches(nn.Module):
    """Each token sees one patch alone, so a changed patch shows where its bits lie."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Conv2d(1, 4, 2, 2), nn.Linear(4, 50), nn.Linear(50, 2)

    def forward(self, x):
        tokens = self.embed(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([torch.ones_like(tokens[:, :1]), tokens], dim=1)
        return self.head(functional.gelu(self.mix(tokens)).mean(dim=1))


def test_tokens_are_located_on_the_images_grid():
    torch.manual_seed(0)
    images = torch.zeros(2, 1, 6, 12)
    images[1, 0, 2:4, 8:10] = 9
    bits = bitexp.extract_bits(Patches(), images)["gelu#1"]
    changed = np.flatnonzero(np.diff(np.asarray(bits), axis=0))
    assert bits.layer_shape == bits[:1].layer_shape == (19, 50) and len(changed) > 3
    assert bits.locate(changed).tolist() == [[bit % 50, 1, 4] for bit in changed]
    assert bits.locate([7]).tolist() == [[7, -1, -1]]
    with pytest.raises(bitexp.InputError, match="whole layer"):
        bits.take(changed).locate([0])
