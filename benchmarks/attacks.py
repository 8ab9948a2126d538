"""Attacks on ResNet-50, against Foolbox with the faster memory format and our use of the heap."""

from functools import partial

import foolbox
import numpy as np
import torch

import bitexp
from benchmarks.measuring import Contender, Row
from benchmarks.networks import photographs, plain_model
from bitexp.attacks.base import l2_norms
from bitexp.attacks.ddn import DDN
from bitexp.attacks.linf import PGD
from bitexp.models.allocator import ROOM_FOR_FEATURE_MAPS
from bitexp.models.spec import ModelSpec
from bitexp.settings.images import DEFAULT_MODEL


class Bench:
    """Some photographs, labelled by the model, and both libraries' forms of that model."""

    def __init__(self, source, count, device="cpu"):
        self.subject = ModelSpec(DEFAULT_MODEL).load().placed(device)
        self.images = (photographs(source, count) / 255).to(device)
        self.labels = self.subject.logits(self.images).argmax(dim=1)
        self.wrapped = foolbox.PyTorchModel(plain_model(DEFAULT_MODEL), (0, 1), device)

    def _in_batches(self, attack, size):
        pairs = zip(self.images.split(size), self.labels.split(size), strict=True)
        return torch.cat([attack(*pair) for pair in pairs])

    def ours(self, attack):
        def run():
            with self.subject.in_use():
                return self._in_batches(
                    lambda x, y: attack.perturb(self.subject, x, y, range(len(x))),
                    self.subject.batch_size,
                )

        return Contender("", run, len(self.images))

    def theirs(self, attack, size, name="Foolbox"):
        """``attack`` takes Foolbox's model, a batch and its labels."""

        def run():
            with ROOM_FOR_FEATURE_MAPS:
                return self._in_batches(partial(attack, self.wrapped), size)

        return Contender(f"{name}, batch {size}", run, len(self.images))


def step_row(bench, sizes, work="PGD step of an image"):
    """Where bfloat16 guides the step, most signs are equal; otherwise nearly all are."""
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=1, random_start=False)
    share = 0.01 if bench.subject.guide() is bench.subject else 0.2

    # Foolbox's cross-entropy has the wrong gradient where a probability rounds to 1.
    is_sound = bench.subject.logits(bench.images).softmax(dim=1).amax(dim=1).cpu() < 1 - 1e-5

    def agree(ours, theirs):
        assert ((ours - theirs)[is_sound].abs() > 1e-6).float().mean() < share

    baselines = [bench.theirs(partial(attack.run, epsilon=8 / 255), size) for size in sizes]
    return Row(work, 2, bench.ours(PGD(8 / 255, steps=1, random_start=False)), baselines, agree)


def step(options):
    yield step_row(Bench(options.photos, 24), (2, 4, 8))


def accuracy(options):
    """The public function, with all its setting up."""
    bench, epsilons = Bench(options.photos, 16), [level / 255 for level in (1, 2, 4, 8)]
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)
    theirs = bench.theirs(lambda *given: ~attack(*given, epsilons=epsilons)[2].T, 4)
    ours = partial(
        bitexp.pgd_accuracy, plain_model(DEFAULT_MODEL), bench.images, bench.labels, epsilons
    )
    yield Row(
        "PGD accuracy at 4 epsilons, an image",
        5,
        Contender("", ours, 16),
        [theirs],
        lambda a, b: np.testing.assert_array_less(a, b.float().mean(dim=0) + 1e-9),
        most_repeats=1,
    )


def minimal(options):
    """Foolbox gets one round with a constant that suits the model, and need not round."""
    bench, medians = Bench(options.photos, 4), []
    attack = foolbox.attacks.L2CarliniWagnerAttack(1, 100, stepsize=0.001, initial_const=0.3)

    def agree(*found):
        for images in found:
            fooled = bench.subject.logits(images.nan_to_num()).argmax(dim=1) != bench.labels
            medians.append(np.median(l2_norms(images - bench.images).where(fooled, torch.inf)))
        assert medians[0] <= medians[1] < np.inf, medians

    yield Row(
        "A minimal-L2 image, 10 steps of DDN",
        5,
        bench.ours(DDN(steps=10)),
        [bench.theirs(attack.run, 4, "Foolbox's Carlini-Wagner")],
        agree,
        lambda _: f" (median L2 {medians[0]:.2f} against {medians[1]:.2f})",
        most_repeats=1,
    )
