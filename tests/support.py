"""Models, files and processes that several tests need."""

import gzip
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

ROOT = Path(__file__).parents[1]
PAPERS_DETECTOR = {"features": "selected", "negatives": "clean", "threshold": "paper"}
WNIDS = [
    "n01440764",
    "n01728572",
    "n01443537",
    "n01728920",
    "n02087394",
    "n02279972",
    "n02123394",
    "n02124075",
]


class SmallCnn(nn.Module):
    """Has a reused in-place ReLU, a ReLU6 and a functional ReLU."""

    def __init__(self):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8)
        self.conv2, self.conv3 = nn.Conv2d(8, 16, 3), nn.Conv2d(16, 32, 3, 2, 1)
        self.relu, self.capped, self.drop = nn.ReLU(inplace=True), nn.ReLU6(), nn.Dropout(0.1)
        self.fc1, self.fc2 = nn.Linear(32 * 36, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.relu(self.conv2(self.relu(self.norm(self.conv1(x)))))
        x = self.capped(self.conv3(x)).flatten(1)
        return self.fc2(self.drop(nn.functional.relu(self.fc1(x))))


class ViewingCnn(nn.Module):
    """Takes RGB, and breaks on channels-last memory."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 5, 3), nn.Linear(256, 10)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(-1, 256))


def mlp(activation=nn.ReLU):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 48),
        activation(),
        nn.Linear(48, 24),
        activation(),
        nn.Linear(24, 10),
    )


def fitted(make, images, labels, steps=90):
    torch.manual_seed(0)
    model, labels = make(), torch.as_tensor(labels)
    optimiser = torch.optim.Adam(model.parameters(), 0.004)
    for _ in range(steps):
        rows = torch.randint(len(labels), (64,))
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def studied(model, images):
    """The model as attacks take it."""
    from bitexp.models.subject import Subject

    return Subject(model, images, fold=False)


def idx_bytes(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx_set(folder, images, labels, train, joint="-", zipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for side, rows in (("train", slice(train)), ("t10k", slice(train, None))):
        for part, array in (("images", images[rows]), ("labels", labels[rows])):
            name, content = f"{side}-{part}{joint}idx{array.ndim}-ubyte", idx_bytes(array)
            (folder / (name + ".gz" * zipped)).write_bytes(
                gzip.compress(content) if zipped else content
            )
    return folder


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name}", str(value))]


def command(*arguments):
    return [sys.executable, "-m", *map(str, arguments)]


def runs(client, level):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`bitexp.level` = '{level}'", max_results=5000)


def artifact(client, run_id, name):
    return Path(client.get_run(run_id).info.artifact_uri.removeprefix("file://")) / name


def cached(folder, kind):
    """When each cache entry of a kind was written."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob(f"*.{kind}")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def running(arguments, **options):
    process = psutil.Popen(arguments, **{"stdout": subprocess.DEVNULL, "text": True} | options)
    try:
        yield process
    finally:
        kill_tree(process)
