"""Training: the stack against a plain PyTorch loop, and `bitexp train` against a Lightning loop."""

import itertools
import logging
import os
import tempfile
from functools import cache

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import bitexp
from benchmarks.measuring import Contender, Row
from bitexp.data.digits import DigitSource
from bitexp.experiments.user_code import NamedFunction
from bitexp.models.stack.epochs import SparseForm
from bitexp.models.stack.module import NetworkStack
from bitexp.models.stack.network import Network, Plan
from bitexp.models.stack.rules import mask_draw
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.recipes import bundled_recipes
from bitexp.store import Store
from bitexp.threads import spans

EPOCHS = 4


@cache
def load(source):
    data = DigitSource.find(source, Store.at().downloads, "").load()
    return data, SparseForm(data.train_images, data.train_labels, 10)


def train(form, count, epochs, **changes):
    values = dict(DropoutSettings()) | {"rate": 0.1, "width": 20, "weight_decay": 0.0}
    plans = [Plan.of(values | changes | {"epochs": epochs, "replicate": r}) for r in range(count)]
    networks = [Network.initial(plan, 784, 10) for plan in plans]
    NetworkStack(form, networks, lambda *_: None).fit("cpu")
    return networks


def fit(model, batches, adversarial_epsilon=0, l1_penalty=0, smearing_penalty=0):
    """The plain loop, which does only the work that its remedy needs."""
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    lower, upper, codes = model[:-2], model[-2:], torch.eye(10) * 2 - 1
    for images, labels in batches:
        targets = codes[labels]
        if adversarial_epsilon:
            half = images[: len(images) // 2].requires_grad_()
            error = nn.functional.mse_loss(model(half), targets[: len(half)])
            (slope,) = torch.autograd.grad(error, half)
            images[: len(half)].add_(slope.sign_(), alpha=adversarial_epsilon).clamp_(0, 1)
        hidden = lower(images)
        loss = nn.functional.mse_loss(upper(hidden), targets)
        if l1_penalty:
            loss = loss + l1_penalty * lower[-2].weight.abs().sum()
        if smearing_penalty:
            loss = loss + smearing_penalty * bitexp.smearing_penalty(hidden, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model


def training_row(source, work, count, target=None, width=20, **remedy):
    """Networks with a remedy have no dropout, whose random draws would slow the plain loop most."""
    (data, form), rate = load(source), 0.0 if remedy else 0.1
    images, labels = torch.from_numpy(data.train_images) / 255, torch.from_numpy(data.train_labels)

    def plain_loop():
        layers = nn.Linear(784, width), nn.Tanh(), nn.Linear(width, 10), nn.Tanh()
        model = nn.Sequential(*[nn.Dropout(0.19)] * bool(rate), *layers)
        rows = (rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(1000))
        fit(model, ((images.index_select(0, r), labels[r]) for r in rows), **remedy)

    def agree(ours, _):
        """The timed loop has its own draws, so it is run again with our first network's."""
        twin, lost = Network.initial(ours.plan, 784, 10), ours.plan.effective_rate
        twin.snapshots["start"] = twin.state[0]

        def batches():
            for _ in range(EPOCHS):
                (order, keys), _ = twin.draw_epoch(form.members)
                twin.losses.append(0)
                for span in spans(len(order), 1000):
                    kept = mask_draw(np.arange(784), keys[span, None]) >= lost * 2**32
                    masked = images[order[span]] * torch.from_numpy(kept) / (1 - lost)
                    yield masked, labels[order[span]]

        theirs = fit(twin.module("start").requires_grad_(), batches(), **remedy)
        for name, weights in ours.module("final").state_dict().items():
            errors = (weights - theirs.state_dict()[name]).abs()
            # A sign, in FGSM or in L1's gradient, turns a rounding error into a whole step.
            has_signs = remedy.keys() & {"adversarial_epsilon", "l1_penalty"}
            assert errors.median() < 5e-4 if has_signs else errors.max() < 1e-4, errors.max()

    def stacked():
        return train(form, count, EPOCHS, rate=rate, width=width, **remedy)[0]

    baseline = Contender("PyTorch loop", plain_loop, EPOCHS)
    return Row(work, target, Contender("", stacked, EPOCHS * count), [baseline], agree)


def stack(options):
    yield training_row(options.mnist, "Network-epoch, 100 networks", 100, 40)


def untuned(options):
    yield training_row(options.mnist, "Network-epoch, 1 network", 1)
    yield training_row(options.mnist, "Network-epoch, 2 networks", 2)
    yield training_row(options.mnist, "Network-epoch, width 10", 20, width=10)
    yield training_row(options.mnist, "Network-epoch, width 64", 20, width=64)
    yield training_row(options.fashion, "Network-epoch, Fashion-MNIST", 20)


def remedies(options):
    for work, remedy in (
        ("adversarial training", {"adversarial_epsilon": 0.05}),
        ("L1", {"l1_penalty": 3e-5}),
        ("smearing penalty", {"smearing_penalty": 0.1}),
    ):
        yield training_row(options.mnist, f"Network-epoch, {work}", 10, 5, **remedy)


def own_module(options):
    """Both sides take the same measures. The sweep also logs its runs and draws its report."""
    data, _ = load(options.fashion)
    train_set, test_set = (
        TensorDataset(torch.from_numpy(images).view(-1, 1, 28, 28) / 255, torch.from_numpy(labels))
        for images, labels in (
            (data.train_images, data.train_labels),
            (data.test_images, data.test_labels),
        )
    )
    file = bundled_recipes()["train/smearing"].with_name("small_cnn.py")
    build, networks, epochs = NamedFunction.find(f"{file}:SmallCnn").call, 3, 3
    logging.disable(logging.WARNING)
    scratch, caches = tempfile.TemporaryDirectory(), itertools.count()
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch.name}/mlflow.db"

    def sweep():
        name = str(next(caches))
        where = {"cache": f"{scratch.name}/{name}", "experiment_name": name, "quiet": True}
        return bitexp.training_sweep(
            build, train_set, test_set, replicates=networks, epochs=epochs, **where
        ).table["accuracy"][0]

    def own_loop():
        accuracies, measured = [], {"train": Subset(train_set, range(2000)), "test": test_set}
        for _ in range(networks):
            module, loader = build(), DataLoader(train_set, 128, shuffle=True)
            Trainer(max_epochs=epochs, barebones=True).fit(module, loader)
            record = bitexp.analyse_model(
                module, measured, measures="accuracy,robustness,smearing,h_c", attacks="fgsm"
            )
            strong = {"measures": "robustness", "attacks": "apgd", "apgd_steps": 20}
            bitexp.analyse_model(module, Subset(test_set, range(2000)), **strong)
            accuracies.append(record.metrics["accuracy"])
        return np.mean(accuracies)

    yield Row(
        "A network of `training_sweep`, small CNN, 3 epochs",
        0.91,
        Contender("", sweep, networks),
        [Contender("Lightning loop and the measures", own_loop, networks)],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=0.02),
        most_repeats=2,
    )
