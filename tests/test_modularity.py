import json
from collections import Counter
from itertools import combinations

import dit
import numpy as np
import pytest
import torch
from backpack import backpack, extend
from backpack.extensions import DiagHessian
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.metrics import mutual_info_score
from torch import nn

import bitexp
from bitexp.data.digits import DigitSource
from bitexp.models.head import head_diagonals
from bitexp.models.stack.network import as_module
from bitexp.modularity import hessian
from bitexp.modularity.binarise import two_means
from bitexp.modularity.relay import Removal, greedy_removal


def information(first, second):
    return mutual_info_score(first, second) / np.log(2)


def joint(bits, nodes):
    return (
        np.unique(bits[:, nodes], axis=0, return_inverse=True)[1]
        if nodes
        else np.zeros(len(bits), int)
    )


def slow_removal(count, measure):
    nodes, order = list(range(count)), []
    values = [measure(nodes)]
    while nodes:
        left = [measure([n for n in nodes if n != node]) for node in nodes]
        index = next(i for i, value in enumerate(left) if value >= max(left) - 1e-12)
        order.append(nodes.pop(index))
        values.append(left[index])
    return order, values


def noisy_code(seed, images=150, nodes=6, classes=3, flips=0.15):
    rng = np.random.default_rng(seed)
    labels = np.arange(images) % classes
    bits = (rng.random((classes, nodes)) < 0.5)[labels] ^ (rng.random((images, nodes)) < flips)
    return bits, labels


@given(st.lists(st.integers(-20, 20), min_size=1, max_size=30))
def test_two_means_finds_the_least_variance(values):
    values = np.array(values, float)

    def spread(upper):
        return sum(part.var() * len(part) for part in (values[upper], values[~upper]) if len(part))

    upper = two_means(values[:, None])[:, 0]
    assert spread(upper) == pytest.approx(min(spread(values > cut) for cut in values))
    assert upper.any() == (np.ptp(values) > 0)


@pytest.mark.parametrize(("seed", "flips"), [(0, 0.15), (1, 0.02), (2, 0.4), (3, 0.0)])
def test_greedy_removal_equals_the_obvious_search(seed, flips):
    bits, labels = noisy_code(seed, flips=flips)
    removal = greedy_removal(bits, labels)
    for c in range(3):
        order, values = slow_removal(
            6, lambda nodes, c=c: information(labels == c, joint(bits, nodes))
        )
        assert removal.order[c].tolist() == order
        np.testing.assert_allclose(removal.values[c], values, atol=1e-12)


def test_more_nodes_than_bits_in_a_word():
    bits, labels = noisy_code(0, images=90, nodes=70, flips=0.01)
    removal = greedy_removal(bits, labels)
    for removed in (0, 60, 68):
        expected = information(labels == 1, joint(bits, removal.order[1, removed:].tolist()))
        assert removal.values[1, removed] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("seed", [0, 1])
def test_coinformation_equals_dit(seed):
    bits, labels = noisy_code(seed, nodes=4, flips=0.25)
    rng = np.random.default_rng(seed)
    predictions = np.where(rng.random(150) < 0.7, labels, rng.integers(3, size=150))
    counts = Counter(
        map(tuple, np.column_stack([labels == 1, predictions == 1, bits]).astype(int).tolist())
    )
    distribution = dit.Distribution(list(counts), [n / 150 for n in counts.values()])

    def measure(nodes):
        rest = [n + 2 for n in range(4) if n not in nodes]
        return (
            nodes
            and dit.multivariate.coinformation(
                distribution, [[0], [1], [n + 2 for n in nodes]], rest
            )
        ) or 0

    order, values = slow_removal(4, measure)
    removal = greedy_removal(bits, labels, measure="coinformation", predictions=predictions)
    assert removal.order[1].tolist() == order
    np.testing.assert_allclose(removal.values[1], values, atol=1e-9)


def test_matrices_and_smearing_worked_out_on_paper():
    removal = Removal(np.array([[2, 0, 3, 1]]), np.array([[1.0, 0.9, 0.7, 0.8, 0.0]]), 1)
    # Losses after the first removal are 0.2 and 0.1; node 3 survives one of them, node 1 both.
    np.testing.assert_allclose(removal.matrix("accumulated"), [[0, 1, 0, 2 / 3]], atol=1e-12)
    np.testing.assert_allclose(removal.matrix("removal"), [[0.2, 0.8, 0.1, 0]])
    matrix = [[1, 0.5], [0.25, 0], [0.5, 1]]
    assert bitexp.smearing(matrix) == (0.75 + 0.5) / 2
    assert bitexp.smearing(matrix, form="pairwise") == (0.25 + 0.5 + 0.25) + 0.5


@given(st.integers(0, 999), st.integers(3, 8))
def test_pairwise_smearing_equals_its_definition(seed, classes):
    matrix = np.random.default_rng(seed).random((classes, 5))
    expected = sum(np.minimum(a, b).sum() for a, b in combinations(matrix, 2))
    assert bitexp.smearing(matrix, form="pairwise") == pytest.approx(expected)


def test_one_hot_nodes_do_not_smear_and_a_shared_code_does():
    shared, labels = noisy_code(0, images=1000, nodes=20, classes=10, flips=0)
    assert bitexp.smearing(bitexp.relay_matrix(np.eye(10)[labels], labels)) == 0
    assert bitexp.smearing(bitexp.relay_matrix(shared, labels)) > 0.2
    with pytest.raises(bitexp.InputError, match="three classes"):
        bitexp.smearing(bitexp.relay_matrix(shared, labels % 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "activations",
    [
        (nn.Tanh, nn.Tanh),
        (nn.Tanh, nn.Sigmoid),
        (nn.ReLU, nn.Sigmoid, nn.Tanh),
        (nn.ELU, nn.ReLU, None),
    ],
)
@pytest.mark.parametrize("working_values", [2**24, 500])
def test_hessian_diagonal_equals_backpack(activations, working_values, monkeypatch):
    monkeypatch.setattr(hessian, "_WORKING_VALUES", working_values)
    torch.manual_seed(0)
    sizes, layers = [7, *[5] * (len(activations) - 1), 3], []
    for index, activation in enumerate(activations):
        layers += [
            nn.Linear(*sizes[index : index + 2], bias=index != 1),
            *([activation()] if activation else []),
        ]
    model, images, labels = (
        nn.Sequential(*layers).double(),
        torch.randn(20, 7).double() * 2,
        torch.arange(20) % 3,
    )
    diagonals, _ = head_diagonals(model, images, labels)
    model, loss = extend(model), extend(nn.CrossEntropyLoss())
    for c in range(3):
        with backpack(DiagHessian()):
            loss(model(images[labels == c]), labels[labels == c]).backward()
        expected = torch.cat([p.diag_h.flatten() for p in model.parameters()])
        torch.testing.assert_close(diagonals[c], expected, rtol=1e-9, atol=1e-12)


def test_a_convolutional_models_head_equals_autograd(cnn, pixels, digits):
    images, labels = pixels[:40], torch.from_numpy(digits[1][:40])
    diagonals, head = head_diagonals(cnn, images, labels)
    assert head.modules == ["fc1", "fc2"]

    def loss(bias):
        logits = torch.func.functional_call(cnn, {"fc1.bias": bias}, images[labels == 0])
        return nn.functional.cross_entropy(logits, labels[labels == 0])

    expected = torch.autograd.functional.hessian(loss, cnn.fc1.bias.detach()).diagonal()
    torch.testing.assert_close(diagonals[0, cnn.fc1.weight.numel() :][:32], expected)


@pytest.mark.parametrize("name", ["net_a", "net_b"])
def test_reference_networks(real_data, name):
    expected = json.loads((real_data / "networks" / f"{name}.json").read_text())
    model = as_module(load_file(real_data / "networks" / f"{name}.safetensors"), "tanh")
    data = DigitSource(str(real_data / "mnist"), "").load()
    accuracies = bitexp.fgsm_accuracy(
        model, data.test_images, data.test_labels, expected["fgsm_epsilons"], loss="output"
    )
    np.testing.assert_allclose(accuracies, expected["fgsm_accuracy"], atol=0.0005)
    hidden = model[:2](torch.from_numpy(data.test_images) / 255)
    smearing = bitexp.smearing(bitexp.relay_matrix(hidden, data.test_labels))
    assert smearing == pytest.approx(expected["smearing"], abs=0.005)
    assert smearing == pytest.approx(expected["smearing_exact_split"], abs=0.002)
    rows = np.concatenate([np.flatnonzero(data.train_labels == c)[:100] for c in range(10)])
    h_c = bitexp.hessian_correlation(model, data.train_images[rows], data.train_labels[rows])
    assert h_c == pytest.approx(expected["h_c"], abs=0.0001)
