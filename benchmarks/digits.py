"""The measures of the dropout experiment."""

import copy

import foolbox
import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import DiagHessian
from torch import nn

import bitexp
from benchmarks.measuring import Contender, Row
from benchmarks.training import load, train
from bitexp.modularity.binarise import two_means
from bitexp.modularity.relay import Removal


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
