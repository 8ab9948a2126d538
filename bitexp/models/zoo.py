"""Models by name: timm's, torchvision's and MLflow's, each with its own preprocessing."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitexp.errors import InputError, one_line, redact
from bitexp.models.weights import load_weights
from bitexp.settings.images import DEFAULT_MODEL
from bitexp.store import digest_bytes


@dataclass(frozen=True)
class Published:
    """A network, and what its source says of preprocessing: mean, std, size, crop, interpolation.

    ``code`` is a digest of whatever decides the forward pass besides the weights.
    """

    network: nn.Module
    preprocessing: dict[str, Any]
    code: str


def is_mlflow_model(name: str) -> bool:
    return bool(re.match(r"\w+:/", name)) or (Path(name).expanduser() / "MLmodel").is_file()


def fetch(name: str, weights: str | None) -> Published:
    """The named model, with its published weights or with those of a file."""
    try:
        # Initialising layers draws random numbers, which are not ours to use up.
        with torch.random.fork_rng(devices=[]):
            published = (
                _from_mlflow(name) if is_mlflow_model(name) else _from_hub(name, not weights)
            )
            if weights:
                load_weights(published.network, Path(weights))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load the model {redact(name)!r} ({one_line(error)}); model takes a timm name, "
            "a torchvision architecture or an MLflow model URI"
        ) from error
    return published


def _from_mlflow(uri: str) -> Published:
    import mlflow.artifacts
    import mlflow.pytorch

    folder = Path(mlflow.artifacts.download_artifacts(uri))
    files = sorted(path for path in (folder / "data").rglob("*") if path.is_file())
    code = digest_bytes(*(path.read_bytes() for path in files))
    return Published(mlflow.pytorch.load_model(str(folder)), {}, code)


def _from_hub(name: str, pretrained: bool) -> Published:
    from torchvision import models

    # The hub logs a line for every retry and every missing token.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if name == DEFAULT_MODEL:
        # timm's class has three ReLU modules a block; torchvision's has the paper's 17 layers.
        from huggingface_hub import hf_hub_download

        network = models.resnet50()
        if pretrained:
            load_weights(network, Path(hf_hub_download(name, "model.safetensors")))
        preprocessing = _of_torchvision(models.ResNet50_Weights.IMAGENET1K_V1)
    elif name in models.list_models(models):
        if name in ("googlenet", "inception_v3") and not pretrained:
            raise InputError(
                f"a weights file does not say whether {name} had transform_input on; give an "
                "MLflow model"
            )
        weights = models.get_model_weights(name)["DEFAULT"]
        network = models.get_model(name, weights=weights if pretrained else None)
        preprocessing = _of_torchvision(weights)
    else:
        import timm

        short = name.removeprefix("timm/")
        on_hub = "/" in short and ":" not in short
        network = timm.create_model(f"hf-hub:{short}" if on_hub else short, pretrained=pretrained)
        config = timm.data.resolve_model_data_config(network)
        preprocessing = config | {"size": config["input_size"][-1], "crop": config["crop_pct"]}
    return Published(network.eval(), preprocessing, name)


def _of_torchvision(weights: Any) -> dict[str, Any]:
    transform = weights.transforms()
    return {
        "mean": transform.mean,
        "std": transform.std,
        "size": transform.crop_size[0],
        "crop": transform.crop_size[0] / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
    }
