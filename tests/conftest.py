import os
import shutil
import sys
from pathlib import Path

# Tests run several processes at once, and spinning threads would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

import mlflow
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from matplotlib.figure import Figure
from PIL import Image
from support import WNIDS, SmallCnn, fitted, write_idx_set

from bitexp.data.sources import mnist_5k
from bitexp.tracking.location import Location

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    database = tmp_path_factory.mktemp("template") / "mlflow.db"
    Location(f"sqlite:///{database}", database).create()
    return database


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's store, cache or folder."""
    for name in (
        "MLFLOW_RUN_ID",
        "MLFLOW_EXPERIMENT_ID",
        "MLFLOW_EXPERIMENT_NAME",
        "BITEXP_OPTUNA_STORAGE",
        "BITEXP_TRACEBACK",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("BITEXP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client(tmp_path, empty_store):
    """The test's MLflow store, copied because making one takes seconds."""
    shutil.copy(empty_store, tmp_path / "mlflow.db")
    return mlflow.MlflowClient()


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but saved as empty files. Rendering is most of a small sweep's time."""
    monkeypatch.setattr(
        Figure, "savefig", lambda _, file, **options: isinstance(file, Path) and file.touch()
    )


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("BITEXP_TEST_DATA")
    if not folder:
        pytest.skip("BITEXP_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def digits():
    """5,000 real digits in a fixed shuffle: [image, row, column] grey levels, and labels."""
    images, labels, _ = mnist_5k()
    order = np.random.default_rng(0).permutation(len(labels))
    return images[order], labels[order].astype(np.int64)


@pytest.fixture(scope="session")
def pixels(digits):
    return torch.from_numpy(digits[0][:, None]) / 255


@pytest.fixture(scope="session")
def idx_folder(tmp_path_factory, digits):
    """Four classes at half resolution, which train in milliseconds."""
    images, labels = digits
    keep = labels < 4
    return write_idx_set(
        tmp_path_factory.mktemp("idx"), images[keep][:500, ::2, ::2], labels[keep][:500], train=400
    )


@pytest.fixture
def quick(idx_folder):
    return {
        "data": idx_folder,
        "rates": "0,0.1",
        "replicates": 2,
        "widths": 6,
        "epochs": 3,
        "batch_size": 50,
        "strong_steps": 3,
        "quiet": True,
    }


@pytest.fixture(scope="session")
def cnn(pixels, digits):
    return fitted(SmallCnn, pixels[:3000], digits[1][:3000])


@pytest.fixture(scope="session")
def small_model(tmp_path_factory, cnn):
    """The settings that name the small CNN as an MLflow model."""
    folder = tmp_path_factory.mktemp("model") / "cnn"
    code = [str(Path(__file__).with_name("support.py"))]
    mlflow.pytorch.save_model(
        cnn, folder, serialization_format="pickle", pip_requirements=[], code_paths=code
    )
    return {"model": str(folder), "mean": 0, "std": 1, "size": 28, "quiet": True}


@pytest.fixture(scope="session")
def photos(tmp_path_factory, digits):
    """Forty digits of each of eight classes, in folders named as the paper's ImageNet classes."""
    root, (images, labels) = tmp_path_factory.mktemp("photos"), digits
    for label, wnid in enumerate(WNIDS):
        (root / wnid).mkdir()
        for index in np.flatnonzero(labels == label)[-40:]:
            Image.fromarray(images[index]).save(root / wnid / f"{index}.png")
    return root
