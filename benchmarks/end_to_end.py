"""Whole commands in fresh processes: on an empty cache, then again on the full one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image, ImageOps

from benchmarks.measuring import peak_of
from benchmarks.networks import photograph_files

HEADER = "| Command | Cold (s) | Cached (s) | Peak private memory (MB) |\n|---|--:|--:|--:|"

SMALL_CNN = """
import numpy as np, sys, torch
from torch import nn
from bitexp.data.sources import mnist_5k
images, labels, _ = mnist_5k()
rows = np.random.default_rng(0).permutation(5000)[: int(sys.argv[1])]
x, y = images[rows, None] / np.float32(255), labels[rows].astype(int)
model = nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(),
                      nn.Flatten(), nn.Linear(1152, 64), nn.ReLU(), nn.Linear(64, 10))
adam = torch.optim.Adam(model.parameters())
for batch in torch.randint(len(x), (100, 64)).numpy():
    adam.zero_grad()
    nn.functional.cross_entropy(model(torch.tensor(x[batch])), torch.tensor(y[batch])).backward()
    adam.step()
OPTIONS = {"attacks": "fgsm,pgd,apgd,ddn", "features": "stability", "epsilons": "0,0.05,0.1"}
"""
FUNCTION = """
import bitexp
bitexp.analyse_model(model, x, y, **OPTIONS)
"""
CALLBACK = """
import bitexp, lightning
class Module(lightning.LightningModule):
    def training_step(self, rows):
        return nn.functional.cross_entropy(model(torch.tensor(x[rows])), torch.tensor(y[rows]))
    def configure_optimizers(self):
        return adam
callback = bitexp.BitexpCallback(x, y, model=lambda _: model, **OPTIONS)
lightning.Trainer(max_epochs=1, callbacks=[callback]).fit(Module(), iter([np.arange(64)]))
"""
EVALUATOR = """
import mlflow
uri = mlflow.pytorch.log_model(model.eval(), input_example=x[:2], pip_requirements=[]).model_uri
mlflow.models.evaluate(uri, x.reshape(len(x), -1), targets=y, model_type="bitexp",
                       evaluator_config=OPTIONS, model_config={"device": "cpu"})
"""


def make_photographs(source, folder, count, size):
    """Two classes of distinct JPEGs, cropped and flipped from the first and last of the source."""
    paths = photograph_files(source)
    for index in range(count):
        label, variant = index % 2, index // 100
        image = Image.open(paths[-(index // 2 % 50) - 1 if label else index // 2 % 50]).convert(
            "RGB"
        )
        image = ImageOps.crop(ImageOps.mirror(image) if variant % 2 else image, variant // 2)
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image.resize(size).save(folder / str(label) / f"{index}.jpg", quality=90)
    return folder


def cases(options, scratch):
    """Name -> a function that gives the arguments of ``python``."""

    def photos(count, size=(500, 375)):
        return make_photographs(options.photos, scratch / f"{count}-{size[0]}", count, size)

    def bitexp(text, *rest):
        return ["-m", "bitexp", *text.split(), *rest]

    mnist, project = ("--data", options.mnist), Path(__file__).parents[1]
    small, fgsm = "dropout --rates 0,0.1", "detect --attacks fgsm --epsilons 8/255"
    papers = f"{fgsm} --features selected --negatives clean --threshold paper --data"
    launch = ["-m", "mlflow", "run", project, "--env-manager", "local", "-e", "dropout"]
    return {
        "`bitexp --help`": lambda: bitexp("--help"),
        "`bitexp demo`": lambda: bitexp("demo"),
        "dropout, 2 rates x 10": lambda: bitexp(small, *mnist),
        "dropout, 2 rates x 10, `mlflow run`": lambda: [
            *launch,
            "-P",
            "rates=0,0.1",
            "-P",
            f"data={options.mnist}",
        ],
        "dropout, 2 rates x 10, Python": lambda: [
            "-c",
            f"import bitexp; bitexp.dropout_sweep(rates=[0, 0.1], data={options.mnist!r})",
        ],
        "dropout, 1 network": lambda: bitexp("dropout --rates 0.1 --replicates 1", *mnist),
        "dropout, Fashion-MNIST, widths 10 and 64 x 5, 20 epochs": lambda: bitexp(
            "dropout --rates 0.1 --widths 10,64 --replicates 5 --epochs 20 --data", options.fashion
        ),
        "dropout, 130 networks, 2 epochs": lambda: bitexp("dropout --epochs 2", *mnist),
        "fiedler, 260 images": lambda: bitexp("fiedler --data", photos(260)),
        "fiedler, 2,600 images": lambda: bitexp("fiedler --data", photos(2600)),
        "fiedler, 100 JPEGs of 12 megapixels": lambda: bitexp(
            "fiedler --data", photos(100, (4000, 3000))
        ),
        "fiedler, 260 images, ResNet-18": lambda: bitexp(
            "fiedler --model timm/resnet18.a1_in1k --data", photos(260)
        ),
        "detect, FGSM, 100 images": lambda: bitexp(fgsm, "--data", photos(100)),
        "detect, the paper's detector, 100 images": lambda: bitexp(papers, photos(100)),
        "detect, the paper's detector, 1,000 images": lambda: bitexp(papers, photos(1000)),
        "detect, both detectors, APGD and DDN, 1,000 digits": lambda: bitexp(
            "detect --model digits-cnn --data mnist-5k --images-per-class 50 --attacks apgd,ddn "
            "--epsilons 0.1 --k 200"
        ),
        "compare, ResNet-18 and MobileNetV3, 100 images": lambda: bitexp(
            "compare --models timm/resnet18.a1_in1k,timm/mobilenetv3_small_100.lamb_in1k "
            "--images-per-class 5 --data",
            options.photos,
        ),
        "train, small CNN, 2 networks": lambda: bitexp(
            "train --data mnist-5k --replicates 2 --epochs 2 --module",
            f"{project}/projects/train/small_cnn.py:SmallCnn",
        ),
        **{
            f"{name}, small CNN, {count:,} digits": (
                lambda code=code, count=count: ["-c", SMALL_CNN + code, str(count)]
            )
            for name, code in (
                ("function", FUNCTION),
                ("callback", CALLBACK),
                ("evaluator", EVALUATOR),
            )
            for count in (500, 5000)
        },
    }


def timed(arguments, folder, cache):
    """Seconds and peak private bytes. Each run has its own store, so it logs everything."""
    folder.mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "BITEXP_CACHE": str(cache),
        "PATH": path,
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }
    with (folder / "log").open("w") as log:
        start = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )

        def private():
            tree = [each.memory_info() for each in [process, *process.children(recursive=True)]]
            return sum(info.rss - getattr(info, "shared", 0) for info in tree)

        with peak_of(private, 0.05) as peak:
            failed = process.wait()
    if failed:
        raise SystemExit((folder / "log").read_text())
    return time.perf_counter() - start, peak[0]


def run(options):
    print(HEADER)
    for name in cases(options, Path()):
        if not options.only or any(part in name for part in options.only):
            with tempfile.TemporaryDirectory() as folder:
                scratch = Path(folder)
                arguments = cases(options, scratch)[name]()
                cold, memory = timed(arguments, scratch / "cold", scratch / "cache")
                cached = (
                    f"{timed(arguments, scratch / 'again', scratch / 'cache')[0]:.1f}"
                    if (scratch / "cache").exists()
                    else ""
                )
                print(f"| {name} | {cold:.1f} | {cached} | {memory / 1e6:,.0f} |", flush=True)
