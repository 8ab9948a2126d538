"""Extraction and detection on ResNet-50 and a ViT."""

import tempfile
import time
from collections import OrderedDict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context

import mlflow
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import Bottleneck
from torchvision.transforms import Normalize

import bitexp
from benchmarks.measuring import Contender, Row
from bitexp.data.framing import Framing
from bitexp.data.layout import files_under
from bitexp.data.pictures import check_pictures, is_image, load_batch
from bitexp.data.sources import IMAGE_SETS, locate
from bitexp.models import zoo
from bitexp.models.onednn import has_kernels_for
from bitexp.models.spec import ModelSpec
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
def plain_model(name):
    """The library's own network behind its normalisation, in its faster memory format."""
    published = zoo.fetch(name, None)
    layers = OrderedDict(scale=Normalize(published.mean, published.std), network=published.network)
    model = torch.nn.Sequential(layers).eval().requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


@cache
def workload(source, name):
    """The images, and the modules whose outputs have the signs of the model's default layers."""
    model, images = plain_model(name), photographs(source, 48 if name == DEFAULT_MODEL else 32)
    if name == DEFAULT_MODEL:
        wanted = [path for path, module in model.named_modules() if isinstance(module, Bottleneck)]
        return model, images, images / 255, ["network.relu", *wanted]
    wanted = [path for path, _ in model.named_modules() if path.endswith("mlp.fc1")]
    return model, images, images / 255, wanted


def with_hooks(source, name, size, autocast=False):
    model, _, plain, names = workload(source, name)
    layers = [[] for _ in names]
    with ExitStack() as hooks, torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        for path, layer in zip(names, layers, strict=True):
            hook = model.get_submodule(path).register_forward_hook(
                lambda *call, to=layer: to.append(packed(call[2]))
            )
            hooks.enter_context(hook)
        for batch in plain.split(size):
            model(batch)
    return [np.concatenate(layer) for layer in layers]


def with_hooks_unsent(*arguments):
    """For timing in another process, where sending the bits back would count as its work."""
    with_hooks(*arguments)


def differ_by_at_most(share):
    def agree(first, second):
        for a, b in zip(first, second, strict=True):
            np.testing.assert_array_less(np.unpackbits(a[: len(b)] ^ b).mean(), share)

    return agree


class Extraction:
    """The contenders for one model's bits."""

    def __init__(self, source, name):
        self.source, self.name, self.loaded = source, name, ModelSpec(name).load()
        self.model, self.images, self.plain, self.names = workload(source, name)
        # In a process of its own, the baseline inherits nothing of our use of the heap.
        self.stock = ProcessPoolExecutor(1, get_context("spawn"))
        self.in_stock(with_hooks_unsent, 4)

    def in_stock(self, function, *options):
        return self.stock.submit(function, self.source, self.name, *options).result()

    def ours(self, precision):
        subject = self.loaded.placed("cpu", precision)
        taps = subject.choose_taps(["all"])

        def run():
            with subject.in_use():
                batches = self.images.split(subject.batch_size)
                readings = [subject.read(batch, taps).bits for batch in batches]
            return [np.concatenate([bits[tap].packed for bits in readings]) for tap in taps]

        return Contender("", run, len(self.images))

    def hooks(self, size, autocast=False):
        run, answer = (
            partial(self.in_stock, each, size, autocast) for each in (with_hooks_unsent, with_hooks)
        )
        name = f"hooks{' under autocast' * autocast}, batch {size}"
        return Contender(name, run, len(self.images), answer)


def extraction(options):
    resnet = Extraction(options.photos, DEFAULT_MODEL)

    def share_of_peak(seconds):
        with FlopCounterMode(display=False) as counter:
            resnet.model(resnet.plain[:1])
        rate = matmul_rate()
        return f" ({counter.get_total_flops() / seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s)"

    yield Row(
        "17 layers of an image, float32",
        1.5,
        resnet.ours("float32"),
        list(map(resnet.hooks, (2, 4, 8))),
        differ_by_at_most(1e-4),
        share_of_peak,
    )
    if not has_kernels_for(torch.bfloat16):
        return
    yield Row(
        "17 layers of an image, bfloat16",
        1.5,
        resnet.ours("bfloat16"),
        [resnet.hooks(size, autocast=True) for size in (4, 8, 16)],
        differ_by_at_most(0.03),
    )
    resnet.stock.shutdown()


def transformer(options):
    vit = Extraction(options.photos, "timm/vit_small_patch16_224.augreg_in21k_ft_in1k")
    baselines = list(map(vit.hooks, (2, 4, 16)))
    yield Row(
        "12 layers of an image, ViT-S", 1, vit.ours("float32"), baselines, differ_by_at_most(1e-4)
    )
    vit.stock.shutdown()


def detector(options):
    """Scoring decoded images with a stability detector, against the model's plain forward pass."""
    with tempfile.TemporaryDirectory() as folder:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        model, images, plain, _ = workload(options.photos, DEFAULT_MODEL)
        data = {"train": list(images[:32]), "val": list(images[32:44])}
        settings = {"features": "stability", "attacks": "fgsm", "epsilons": "8/255", "pairs": "all"}
        settings |= {"negatives": "clean", "cache": folder, "quiet": True}
        fitted = bitexp.load_detector(bitexp.detect_sweep(data=data, **settings).run_id)

    def forward(size):
        with torch.inference_mode():
            return torch.cat([model(batch).argmax(dim=1) for batch in plain[:32].split(size)])

    yield Row(
        "Scoring an image with the detector",
        0.29,
        Contender("", lambda: fitted.score(images[:32])["prediction"], 32),
        [Contender(f"one forward pass, batch {n}", partial(forward, n), 32) for n in (2, 4, 8)],
        np.testing.assert_array_equal,
    )
