import copy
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
from bitexp.errors import NotApplicableError
from bitexp.models.stack.network import as_module
from bitexp.models.subject import Subject
from bitexp.modularity import covariance, hessian
from bitexp.modularity.binarise import two_means
from bitexp.modularity.hessian import Linear, class_correlations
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


def hessian_correlations(model, images, labels):
    subject = Subject(model, images)
    inputs = subject.read(images, [subject.head.start]).units[subject.head.start]
    return subject.head.correlations(inputs, labels.numpy()), subject.head


def backpack_correlations(model, images, labels):
    """From BackPACK's whole Hessian diagonals, in float64."""
    model, loss = extend(copy.deepcopy(model).double()), extend(nn.CrossEntropyLoss())
    diagonals = []
    for c in labels.unique():
        with backpack(DiagHessian()):
            loss(model(images[labels == c].double()), labels[labels == c]).backward()
        diagonals.append(torch.cat([p.diag_h.flatten() for p in model.parameters()]))
    return np.corrcoef(torch.stack(diagonals))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "activations",
    [
        (None,),
        (nn.Tanh, nn.Tanh),
        (nn.Tanh, nn.Sigmoid),
        (nn.ReLU, nn.Sigmoid, nn.Tanh),
        (nn.ELU, nn.ReLU, None),
        (nn.Tanh, None, nn.ELU, nn.Sigmoid),
    ],
)
@pytest.mark.parametrize("in_pieces", [False, True])
# Few images of many classes are compared in pairs, and many of few by parameters.
@pytest.mark.parametrize(("count", "classes"), [(20, 3), (12, 9)])
def test_class_correlations_equal_backpack(activations, in_pieces, count, classes, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(hessian, "_WORKING_VALUES", 60)
        monkeypatch.setattr(covariance, "_WORKING_VALUES", 60)
    torch.manual_seed(0)
    sizes, layers = [7, *[5] * (len(activations) - 1), classes + 1], []
    for index, activation in enumerate(activations):
        layers += [
            nn.Linear(*sizes[index : index + 2], bias=index != 1),
            *([activation()] if activation else []),
        ]
    model, images = nn.Sequential(*layers).double(), torch.randn(count, 7).double() * 2
    labels = torch.arange(count) % classes + 1
    matrix, _ = hessian_correlations(model, images, labels)
    np.testing.assert_allclose(matrix, backpack_correlations(model, images, labels), atol=1e-10)


@pytest.mark.filterwarnings("ignore")
def test_a_convolutional_models_head_equals_backpack(cnn, pixels, digits):
    images, labels, features = pixels[:40], torch.from_numpy(digits[1][:40]), []
    with cnn.fc1.register_forward_pre_hook(lambda _, args: features.append(args[0].detach())):
        cnn(images)
    matrix, head = hessian_correlations(cnn, images, labels)
    assert head.modules == ["fc1", "fc2"]
    expected = backpack_correlations(nn.Sequential(cnn.fc1, nn.ReLU(), cnn.fc2), *features, labels)
    np.testing.assert_allclose(matrix, expected, atol=1e-5)


def pairwise_correlations(first, second, inputs, labels):
    """For linear, ReLU, linear. Variances are sums over pairs of classes, so nothing cancels."""
    inputs, first, second = inputs.double(), first.double(), second.double()
    hidden = (inputs @ first.T).relu()
    p = (hidden @ second.T).softmax(dim=1)
    pairs = p[:, :, None] * p[:, None] / 2
    diagonals = []
    for jacobian, gate, values in (
        (second, hidden > 0, inputs),
        (torch.eye(len(second)), 1, hidden),
    ):
        gaps = (jacobian[:, None] - jacobian).double().square()
        units = torch.einsum("nab,abu->nu", pairs, gaps) * gate
        diagonals.append((units[:, :, None] * values[:, None].square()).flatten(1))
    means = [torch.cat(diagonals, dim=1)[labels == c].mean(dim=0) for c in labels.unique()]
    return np.corrcoef([mean / mean.max() for mean in means])


@pytest.mark.parametrize("margin", [2, 25, 60, 200])
@pytest.mark.parametrize("shift", [0, 1], ids=["right", "wrong"])
def test_a_confident_network_has_its_float64_correlations(margin, shift):
    torch.manual_seed(0)
    truth = torch.arange(40) % 4
    inputs = torch.eye(4, 6)[truth] + 0.01 * torch.randn(40, 6)
    first = torch.eye(5, 6) + 0.05 * torch.rand(5, 6)
    second = margin * torch.eye(4, 5) + torch.randn(4, 5)
    steps = [Linear(first, None), torch.relu, Linear(second, None)]
    labels = (truth + shift) % 4
    np.testing.assert_allclose(
        class_correlations(steps, inputs, labels),
        pairwise_correlations(first, second, inputs, labels),
        atol=2e-5,
    )


@pytest.mark.parametrize("images", [600, 3000])
def test_h_c_of_many_classes_never_holds_classes_by_parameters(images, monkeypatch):
    monkeypatch.setattr(covariance, "_WORKING_VALUES", 2**18)
    torch.manual_seed(0)
    layer = Linear(torch.randn(200, 100) / 5, torch.randn(200))
    inputs, labels = torch.rand(images, 100), torch.arange(images) % 200
    with torch.profiler.profile(profile_memory=True) as profile:
        matrix = class_correlations([layer], inputs, labels)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest < 200 * layer.weight.numel() * 4 / 3

    p = layer(inputs).double().softmax(dim=1).view(-1, 200, 200)
    squares = nn.functional.pad(inputs.double().square(), (0, 1), value=1).view(-1, 200, 101)
    diagonals = torch.einsum("nco,nci->coi", p * (1 - p), squares).flatten(1)
    np.testing.assert_allclose(matrix, torch.corrcoef(diagonals), atol=1e-5)


def small_head(*, first=1.0, bias=0.0, second=1.0):
    torch.manual_seed(0)
    hidden = Linear(first * torch.randn(5, 4), torch.full((5,), bias))
    return [hidden, torch.relu, Linear(second * torch.randn(3, 5), torch.randn(3))]


def test_a_collapsed_network_is_named_and_gets_no_number():
    inputs, labels = torch.linspace(-1, 1, 120).view(30, 4), torch.arange(30) % 3
    equal_but_for_rounding = 3 + 3e-7 * inputs
    for steps, values, cause in (
        (small_head(), equal_but_for_rounding, "inputs"),
        (small_head(bias=-100.0), inputs, "hidden values"),
        (small_head(first=0.0, bias=1.0), inputs, "hidden values"),
        (small_head(second=0.0), inputs, "outputs"),
    ):
        with pytest.raises(NotApplicableError, match=f"{cause} are the same .* collapsed"):
            class_correlations(steps, values, labels)
    for constant in (np.ones((30, 4), bool), np.zeros((30, 4)), equal_but_for_rounding):
        with pytest.raises(NotApplicableError, match="collapsed"):
            bitexp.relay_matrix(constant, labels)
    one_image_differs = np.eye(30, 4)[::-1]
    assert greedy_removal(one_image_differs, labels).values[:, 0].max() > 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_h_c_refuses_values_that_are_not_finite(value):
    inputs, labels = torch.linspace(-1, 1, 120).view(30, 4), torch.arange(30) % 3
    spoilt = inputs.clone()
    spoilt[7, 2] = value
    for steps, values in ((small_head(), spoilt), (small_head(second=value), inputs)):
        with pytest.raises(bitexp.InputError, match="NaN or infinity") as caught:
            class_correlations(steps, values, labels)
        assert not isinstance(caught.value, NotApplicableError)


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
