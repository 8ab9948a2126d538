from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from bitexp.models.stack.epochs import DenseForm, SparseForm
from bitexp.models.stack.module import NetworkStack
from bitexp.models.stack.network import Network, Plan, balanced_accuracies
from bitexp.models.stack.rules import mask_draw
from bitexp.settings.dropout import DESCRIBED, DropoutSettings


def plan(**changes):
    values = dict(DropoutSettings()) | {
        "replicate": 0,
        "rate": 0.1,
        "width": 20,
        "weight_decay": 0.0,
        "batch_size": 270,
    }
    return Plan.of(values | changes)


@pytest.fixture(scope="module")
def data(digits):
    return digits[0][:600].reshape(600, -1), digits[1][:600], 10


def trained(form, plans, device="cpu"):
    networks, sizes = [Network.initial(p, form.pixels, form.classes) for p in plans], []
    NetworkStack(form, networks, lambda retired, live: sizes.append(len(retired + live))).fit(
        device
    )
    return networks, sizes


CASES = [
    {},
    {"rate": 0.0, "width": 16},
    {"rate": 0.3, "width": 3, "weight_decay": 0.01, "stop_images": 20},
    DESCRIBED | {"rate": 0.4, "width": 37},
    {"dropout_on": "hidden", "width": 32},
    {"adversarial_epsilon": 0.1, "width": 3},
    {"l1_penalty": 1e-4, "smearing_penalty": 0.3, "width": 32},
    DESCRIBED | {"adversarial_epsilon": 0.05, "smearing_penalty": 0.1, "width": 17},
]
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("changes", CASES)
@pytest.mark.parametrize("classes", [10, 19])
def test_sparse_and_dense_forms_agree(data, changes, classes, device):
    images, labels = data[0], data[1] if classes == 10 else np.arange(600) % classes
    plans = [plan(**changes, epochs=2, replicate=replicate) for replicate in range(2)]
    sparse, _ = trained(SparseForm(images, labels, classes), plans)
    dense, _ = trained(DenseForm(images, labels, classes, device), plans, device)
    for ours, theirs in zip(sparse, dense, strict=True):
        apart = np.flatnonzero(~np.isclose(ours.state, theirs.state, 1e-7, 3e-5).all(axis=0))
        # Where a pixel's slope is a rounding error from zero, FGSM may step either way.
        pixels_allowed = 2 if ours.plan.adversarial_epsilon else 0
        assert len(set(apart // ours.plan.width)) <= pixels_allowed
        np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-5)
        np.testing.assert_allclose(ours.accuracies, theirs.accuracies, atol=0.005)


@pytest.mark.parametrize(
    "changes",
    [
        {"learning_rate": 0.01},
        {"batch_size": 100},
        {"output": "sigmoid"},
        {"targets": "binary"},
        {"dropout_on": "hidden"},
        {"stop_with_dropout": False},
        {"stop_images": 20},
        {"width": 7},
        {"seed": 1, "rate": 0.3, "weight_decay": 0.1},
        {"adversarial_epsilon": 0.1, "l1_penalty": 1e-4, "smearing_penalty": 0.2},
    ],
    ids=",".join,
)
def test_each_network_of_a_dense_stack_keeps_its_own_settings(data, changes):
    form, common = DenseForm(*data, "cpu"), {"rate": 0.5}
    first, stacked, alone = (
        Network.initial(plan(**common | own), 784, 10) for own in ({}, changes, changes)
    )
    form.advance([first, stacked])
    form.advance([alone])
    np.testing.assert_allclose(stacked.state, alone.state, atol=3e-5)
    assert stacked.losses == pytest.approx(alone.losses)
    assert stacked.accuracies == pytest.approx(alone.accuracies)


def test_a_dense_stack_that_does_not_fit_takes_turns_with_the_same_result(data, monkeypatch):
    plans = [plan(rate=0.2, replicate=replicate) for replicate in range(5)]
    together, in_turns = ([Network.initial(p, 784, 10) for p in plans] for _ in range(2))
    DenseForm(*data, "cpu").advance(together)
    monkeypatch.setattr("bitexp.models.batches.free_memory", lambda device: 20 * 2**20)
    (form := DenseForm(*data, "cpu")).advance(in_turns)
    assert [turns.size for turns in form._turns.values()] == [2]
    for first, second in zip(together, in_turns, strict=True):
        np.testing.assert_allclose(first.state, second.state, atol=3e-5)


def unexplained_variance(hidden, labels):
    class_means = torch.stack([hidden[labels == label].mean(dim=0) for label in range(10)])
    explained = class_means[labels].var(dim=0, correction=0)
    return (1 - explained / (hidden.var(dim=0, correction=0) + 0.01)).mean()


@pytest.mark.parametrize(
    ("epsilon", "l1", "smearing"), [(0, 0, 0), (0.1, 0, 0), (0, 1e-4, 0), (0, 0, 0.2)]
)
def test_training_equals_a_plain_torch_loop(data, epsilon, l1, smearing):
    remedies = {"adversarial_epsilon": epsilon, "l1_penalty": l1, "smearing_penalty": smearing}
    form, network = SparseForm(*data), Network.initial(plan(weight_decay=1e-3, **remedies), 784, 10)
    network.snapshots["start"] = network.state[0].copy()
    model = network.module("start").requires_grad_()
    assert 0.99 / 28 < model[0].weight.abs().max() <= 1 / 28
    optimiser = torch.optim.Adam(model.parameters(), 0.001, weight_decay=0.001)
    images, labels = torch.from_numpy(data[0]) / 255, torch.from_numpy(data[1])

    def error(batch, classes):
        return torch.nn.functional.mse_loss(model(batch), torch.eye(10)[classes] * 2 - 1)

    for _ in range(3):
        (order, keys), _ = network.draw_epoch(form.members)
        kept = mask_draw(np.arange(784), keys[:, None].astype(np.int64)) >= 0.19 * 2**32
        parts = images[order], torch.from_numpy(kept) / 0.81, labels[order]
        for clean, mask, classes in zip(*(part.split(270) for part in parts), strict=True):
            (slope,) = torch.autograd.grad(error(clean.requires_grad_() * mask, classes), clean)
            slope[len(slope) // 2 :] = 0
            batch = (clean.detach() + epsilon * slope.sign()).clamp(0, 1) * mask
            loss = error(batch, classes) + l1 * model[0].weight.abs().sum()
            optimiser.zero_grad()
            (loss + smearing * unexplained_variance(model[:2](batch), classes)).backward()
            optimiser.step()
        form.advance([network])
    network.snapshots["end"] = network.state[0]
    torch.testing.assert_close(
        network.module("end").state_dict(), model.state_dict(), atol=2e-5, rtol=0
    )


def test_masks_are_uniform_and_unrelated():
    keys = np.random.default_rng(0).integers(2**32, size=(20_000, 1))
    kept = mask_draw(np.arange(200), keys) >= plan(rate=0.2).threshold("input")
    assert np.abs(kept.mean(axis=0) - 0.64).max() < 0.015
    assert np.abs(np.corrcoef(kept.T) - np.eye(200)).max() < 0.035


def test_a_network_does_not_depend_on_its_stack_and_replicates_differ(data):
    form, plans = (
        SparseForm(*data),
        [plan(epochs=3, replicate=r, rate=p) for p in (0.1, 0.2) for r in range(2)],
    )
    together, (alone,) = trained(form, plans)[0], trained(form, plans[1:2])[0]
    assert np.array_equal(together[1].state, alone.state)
    draws = [network.draw_epoch(form.members)[0] for network in together]
    assert len({d.order.tobytes() for d in draws}) == len({d.keys.tobytes() for d in draws}) == 4


def test_stop_rule_control_and_retirement(data):
    form = SparseForm(*data)
    common = {"stop_accuracy": 0.7, "learning_rate": 0.01, "max_epochs": 40, "control_steps": 0}
    plans = [
        plan(**common),
        plan(**common | {"control_steps": 100}),
        plan(**common | {"stop_accuracy": 1.0}),
    ]
    (early, controlled, capped), sizes = trained(form, plans)
    assert early.converged and max(early.accuracies[:-1]) < 0.7 <= early.accuracies[-1]
    assert (capped.converged, capped.stop_epoch) == (False, 40)
    assert early.epoch == controlled.stop_epoch < controlled.epoch == 34
    assert np.array_equal(early.snapshots["final"], controlled.snapshots["final"])
    (fixed,), _ = trained(form, [replace(plans[0], epochs=34)])
    assert np.array_equal(fixed.snapshots["final"], controlled.snapshots["control"])
    assert sum(sizes) == early.epoch + 34 + 40


def test_a_restored_network_trains_on_exactly(data):
    form, network = SparseForm(*data), Network.initial(plan(), 784, 10)
    form.advance([network])
    restored = Network.restore(network.plan, *network.dump())
    form.advance([network, restored])
    assert np.array_equal(network.state, restored.state) and network.losses == restored.losses


def test_balanced_accuracy_equals_scikit_learn():
    rng = np.random.default_rng(0)
    outputs, labels = rng.random((200, 4)), rng.integers(4, size=200)
    expected = [balanced_accuracy_score(labels == c, outputs[:, c] > 0.5) for c in range(4)]
    np.testing.assert_allclose(balanced_accuracies(outputs, labels, 0.5), expected)
