"""Training, extraction and attack on a GPU. Each answer is brought back, so the clock waits."""

from dataclasses import replace

import numpy as np

from benchmarks.attacks import Bench, step_row
from benchmarks.measuring import Contender, Row
from benchmarks.networks import differ_by_at_most, photographs
from benchmarks.training import load, train
from bitexp.models.spec import ModelSpec
from bitexp.models.stack.epochs import DenseForm
from bitexp.settings.images import DEFAULT_MODEL


def training(options, device="cuda", count=104):
    data, sparse = load(options.mnist)
    dense = DenseForm(data.train_images, data.train_labels, 10, device)

    def losses(form):
        return Contender("bitexp on the CPU", lambda: train(form, count, 2), 2 * count)

    def agree(first, second):
        np.testing.assert_allclose(
            *([n.losses for n in each] for each in (first, second)), rtol=1e-3
        )

    yield Row("Network-epoch on a GPU", None, losses(dense), [losses(sparse)], agree)


def extraction(options, device="cuda", count=256):
    loaded, images = ModelSpec(DEFAULT_MODEL).load(), photographs(options.photos, count)

    def bits(subject):
        taps = subject.choose_taps(["all"])
        return Contender(
            "bitexp on the CPU",
            lambda: [each.packed for each in subject.read(images, taps).bits.values()],
            count,
        )

    ours, theirs = bits(loaded.placed(device)), [bits(loaded.subject)]
    yield Row("17 layers of an image on a GPU", None, ours, theirs, differ_by_at_most(1e-4))


def attack(options, device="cuda", count=256):
    row = step_row(Bench(options.photos, count, device), (32, 128), "PGD step of an image on a GPU")

    def waited_for(contender):
        return replace(contender, run=lambda: contender.run().cpu())

    # Foolbox runs in TF32, which changes some signs.
    def agree(ours, theirs):
        assert ((ours - theirs).abs() > 1e-6).float().mean() < 0.2

    baselines = list(map(waited_for, row.baselines))
    yield replace(row, ours=waited_for(row.ours), baselines=baselines, agree=agree)
