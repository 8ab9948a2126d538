"""The steps of the dropout experiment."""

import copy
from dataclasses import fields
from functools import cache

import foolbox
import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import DiagHessian
from torch import nn

import bitexp
from benchmarks.measuring import Contender, Row
from bitexp.data.digits import DigitSource
from bitexp.models.stack.epochs import SparseForm
from bitexp.models.stack.module import NetworkStack
from bitexp.models.stack.network import Network, Plan
from bitexp.models.stack.rules import mask_draw
from bitexp.modularity.binarise import two_means
from bitexp.modularity.relay import Removal
from bitexp.settings.dropout import DropoutSettings
from bitexp.store import Store
from bitexp.threads import spans


@cache
def load(source):
    data = DigitSource.find(source, Store.at().downloads, "").load()
    return data, SparseForm(data.train_images, data.train_labels, 10)


def train(form, count, epochs, width=20):
    values = dict(DropoutSettings()) | {
        "rate": 0.1,
        "width": width,
        "weight_decay": 0.0,
        "epochs": epochs,
    }
    plans = [
        Plan(*((values | {"replicate": r})[f.name] for f in fields(Plan))) for r in range(count)
    ]
    networks = [Network.initial(plan, 784, 10) for plan in plans]
    NetworkStack(form, networks, lambda *_: None).fit("cpu")
    return networks


def training_row(source, work, count, width, target=None):
    data, form = load(source)
    images, targets = (
        torch.from_numpy(data.train_images) / 255,
        torch.eye(10)[data.train_labels] * 2 - 1,
    )

    def fit(model, batches):
        optimiser = torch.optim.Adam(model.parameters(), fused=True)
        for batch, target in batches:
            optimiser.zero_grad()
            nn.functional.mse_loss(model(batch), target).backward()
            optimiser.step()
        return model

    def plain_loop():
        layers = nn.Linear(784, width), nn.Tanh(), nn.Linear(width, 10), nn.Tanh()
        rows = (rows for _ in range(4) for rows in torch.randperm(len(images)).split(1000))
        fit(nn.Sequential(nn.Dropout(0.19), *layers), ((images[r], targets[r]) for r in rows))

    def agree(ours, _):
        """The timed loop draws its own masks, so it is run again with our first network's."""
        twin = Network.initial(ours.plan, 784, 10)
        twin.snapshots["start"] = twin.state[0]

        def batches():
            for _ in range(4):
                (order, keys), _ = twin.draw_epoch(form.members)
                twin.losses.append(0)
                for span in spans(len(order), 1000):
                    kept = mask_draw(np.arange(784), keys[span, None]) >= 0.19 * 2**32
                    yield images[order[span]] * torch.from_numpy(kept) / 0.81, targets[order[span]]

        model = fit(twin.module("start").requires_grad_(), batches())
        torch.testing.assert_close(
            ours.module("final").state_dict(), model.state_dict(), atol=1e-4, rtol=0
        )

    ours = Contender("", lambda: train(form, count, 4, width)[0], 4 * count)
    return Row(work, target, ours, [Contender("PyTorch loop", plain_loop, 4)], agree)


def training(options):
    yield training_row(options.mnist, "Network-epoch, 100 networks", 100, 20, 10)


def training_untuned(options):
    yield training_row(options.mnist, "Network-epoch, 1 network", 1, 20)
    yield training_row(options.mnist, "Network-epoch, 2 networks", 2, 20)
    yield training_row(options.mnist, "Network-epoch, width 10", 20, 10)
    yield training_row(options.mnist, "Network-epoch, width 64", 20, 64)
    yield training_row(options.fashion, "Network-epoch, Fashion-MNIST", 20, 20)


def trained(options):
    data, form = load(options.mnist)
    model = train(form, 1, 40)[0].module("final")
    return model, torch.from_numpy(data.test_images) / 255, torch.from_numpy(data.test_labels)


def fgsm(options):
    (model, images, labels), epsilons = trained(options), [i / 20 for i in range(7)]

    def with_foolbox(size):
        wrapped, attack = foolbox.PyTorchModel(model, (0, 1), "cpu"), foolbox.attacks.FGSM()
        batches = zip(images.split(size), labels.split(size), strict=True)
        fooled = torch.cat(
            [attack(wrapped, *batch, epsilons=epsilons)[2] for batch in batches], dim=1
        )
        return (~fooled & ~fooled[0]).double().mean(dim=1)

    yield Row(
        "FGSM curve, 7 epsilons, 10,000 images",
        15,
        Contender("", lambda: bitexp.fgsm_accuracy(model, images, labels, epsilons)),
        [
            Contender("Foolbox", lambda: with_foolbox(10_000)),
            Contender("Foolbox, batch 1,000", lambda: with_foolbox(1000)),
        ],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=2e-4),
    )


def relay(options):
    model, images, labels = trained(options)
    hidden, labels = model[:2](images).numpy(), labels.numpy()

    def entropy(codes):
        shares = np.unique(codes, return_counts=True)[1] / len(codes)
        return -shares @ np.log2(shares)

    def with_unique():
        codes, orders, curves = two_means(hidden) @ (2 << np.arange(20)), [], []
        for is_class in labels == np.arange(10)[:, None]:
            nodes, mask, prior = list(range(20)), 2**21 - 2, entropy(is_class)
            order, values = [], [prior + entropy(codes) - entropy(codes | is_class)]
            while nodes:
                states = (codes & mask & ~(2 << node) for node in nodes)
                left = np.array([prior + entropy(s) - entropy(s | is_class) for s in states])
                best = int(np.argmax(left >= left.max() - 1e-12))
                order.append(nodes.pop(best))
                values.append(left[best])
                mask &= ~(2 << order[-1])
            orders.append(order)
            curves.append(values)
        return Removal(np.array(orders), np.array(curves), 0).matrix()

    yield Row(
        "Relay matrix, 20 nodes",
        100,
        Contender("", lambda: bitexp.relay_matrix(hidden, labels)),
        [Contender("`np.unique` on integer codes", with_unique)],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-8),
    )


def hessian(options):
    model, images, labels = trained(options)
    rows = torch.cat([(labels == c).nonzero()[:100, 0] for c in range(10)])
    images, labels = images[rows], labels[rows]
    extended, loss = extend(copy.deepcopy(model).requires_grad_()), extend(nn.CrossEntropyLoss())

    def with_backpack():
        diagonals = []
        for batch in zip(images.split(100), labels.split(100), strict=True):
            with backpack(DiagHessian()):
                loss(extended(batch[0]), batch[1]).backward()
            diagonals.append(torch.cat([p.diag_h.flatten() for p in extended.parameters()]))
        return np.corrcoef(torch.stack(diagonals))[np.triu_indices(10, 1)].mean()

    yield Row(
        "Ten Hessian diagonals and H_c",
        5,
        Contender("", lambda: bitexp.hessian_correlation(model, images, labels)),
        [Contender("BackPACK", with_backpack)],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5),
    )
