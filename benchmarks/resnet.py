"""Extraction and attack on ResNet-50."""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context

import foolbox
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import Contender, Row
from bitexp.attacks.linf import PGD
from bitexp.borrow import batches
from bitexp.data.framing import Framing
from bitexp.data.layout import files_under
from bitexp.data.pictures import check_pictures, is_image, load_batch
from bitexp.data.sources import IMAGE_SETS, locate
from bitexp.models.classifier import ModelSpec
from bitexp.models.extraction import extract
from bitexp.settings.images import DEFAULT_MODEL
from bitexp.store import Store


def photograph_files(source):
    return list(filter(is_image, files_under(locate(source, IMAGE_SETS, Store.at().downloads))))


def photographs(source, count):
    paths = photograph_files(source)
    pictures = check_pictures(paths[:: len(paths) // count][:count], Store.at())
    return load_batch(pictures, Framing(height=224, width=224, resize=(256, 256)))


def packed(activations):
    return np.packbits((activations > 0).flatten(1).numpy(), axis=1, bitorder="little")


def matmul_rate():
    """The best float32 rate of the three matrix-multiply libraries at hand."""
    a, best = torch.rand(2048, 2048), np.inf
    blocked = a.to_mkldnn()
    for product in (
        lambda: a @ a,
        lambda: a.numpy() @ a.numpy(),
        lambda: torch.nn.functional.linear(blocked, blocked),
    ):
        time.sleep(0.3)
        for _ in range(8):
            start = time.perf_counter()
            product()
            best = min(best, time.perf_counter() - start)
    return 2 * 2048**3 / best


@cache
def workload(source):
    classifier, images = ModelSpec(DEFAULT_MODEL).load(), photographs(source, 64)
    taps = [tap for tap in classifier.taps if tap.default]
    names = ["network.relu", *(f"network.{tap.name.removesuffix('.relu')}" for tap in taps[1:])]
    return classifier, images, (images / 255).contiguous(), taps, names


def with_hooks(source, size):
    classifier, _, plain, _, names = workload(source)
    layers = [[] for _ in names]
    with ExitStack() as hooks, torch.inference_mode():
        for name, layer in zip(names, layers, strict=True):
            hook = classifier.model.get_submodule(name).register_forward_hook(
                lambda *call, to=layer: to.append(packed(call[2]))
            )
            hooks.enter_context(hook)
        for batch in plain.split(size):
            classifier.model(batch)
    return [np.concatenate(layer) for layer in layers]


def with_hooks_unsent(source, size):
    """For timing in another process, where sending the bits back would count as its work."""
    with_hooks(source, size)


def extraction(options):
    classifier, images, plain, taps, names = workload(options.photos)
    model = classifier.model
    # bitexp tunes the allocator of its whole process, which a user without it would not have.
    stock = ProcessPoolExecutor(1, get_context("spawn"))

    def in_stock(function, size):
        return stock.submit(function, options.photos, size).result()

    in_stock(with_hooks_unsent, 4)

    def with_torchlens():
        import torchlens

        with torch.no_grad():
            found = [torchlens.extract(model, batch, names) for batch in plain[:16].split(8)]
        return [np.concatenate([packed(each[name]) for each in found]) for name in names]

    def ours(precision):
        fast = classifier.runnable("cpu", precision)
        return Contender("", lambda: [b.packed for b in extract(fast, images, taps).bits], 64)

    def differ_by_at_most(share):
        def agree(first, second):
            for a, b in zip(first, second, strict=True):
                np.testing.assert_array_less(np.unpackbits(a[: len(b)] ^ b).mean(), share)

        return agree

    def share_of_peak(seconds):
        with FlopCounterMode(display=False) as counter:
            model(plain[:1])
        rate = matmul_rate()
        return f" ({counter.get_total_flops() / seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s)"

    def hooks(size):
        run, answer = (partial(in_stock, each, size) for each in (with_hooks_unsent, with_hooks))
        return Contender(f"hooks, batch {size}", run, 64, answer)

    def tuned_hooks(size):
        name = f"hooks, batch {size}, our allocator settings"
        return Contender(name, lambda: with_hooks(options.photos, size), 64)

    # TorchLens goes last, because it leaves torch's functions wrapped.
    yield Row(
        "17 layers of an image, float32",
        2,
        ours("float32"),
        [hooks(32), hooks(2), hooks(4), hooks(8), tuned_hooks(32), tuned_hooks(8)],
        differ_by_at_most(1e-4),
        share_of_peak,
    )
    yield Row(
        "17 layers of an image, bfloat16", 4, ours("bfloat16"), [hooks(32)], differ_by_at_most(0.03)
    )
    yield Row(
        "17 layers of an image, float32",
        None,
        ours("float32"),
        [Contender("TorchLens", with_torchlens, 16)],
        differ_by_at_most(1e-4),
    )
    stock.shutdown()


def pgd(options):
    classifier, images = ModelSpec(DEFAULT_MODEL).load(), photographs(options.photos, 32) / 255
    fast, plain, epsilon = classifier.runnable("cpu"), images.contiguous(), 8 / 255
    labels = fast(images).argmax(dim=1)
    wrapped = foolbox.PyTorchModel(classifier.model, (0, 1), "cpu")
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=1, random_start=False)

    def with_foolbox(size):
        pairs = zip(plain.split(size), labels.split(size), strict=True)
        return torch.cat([attack.run(wrapped, *pair, epsilon=epsilon) for pair in pairs])

    def ours():
        step = PGD(epsilon, steps=1, random_start=False)
        return torch.cat(
            [step.perturb(fast, images[s], labels[s], []) for s in batches(fast, images)]
        )

    yield Row(
        "PGD step of an image",
        2,
        Contender("", ours, 32),
        [
            Contender(f"Foolbox, batch {size}", lambda size=size: with_foolbox(size), 32)
            for size in (32, 4)
        ],
        lambda a, b: np.testing.assert_array_less(((a - b).abs() > 1e-6).float().mean(), 0.01),
    )
