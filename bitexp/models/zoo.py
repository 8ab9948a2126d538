"""Models by name: torchvision's, timm's, Hugging Face's and MLflow's, with their preprocessing."""

import json
import logging
import math
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitexp.data.framing import Framing
from bitexp.errors import InputError, one_line, redact
from bitexp.models.digits_cnn import DIGITS_CNN, digits_cnn
from bitexp.models.hugging_face import describe_transformers, from_transformers
from bitexp.models.mlflow_models import from_mlflow, is_mlflow_model
from bitexp.models.published import Published, digest_code
from bitexp.models.weights import Weights, load_weights
from bitexp.settings.images import DEFAULT_MODEL
from bitexp.store import digest

__all__ = ["Published", "describe", "fetch", "is_mlflow_model", "is_model_folder"]

# Two overlapping calls would restore each other's settings in the wrong order.
_SILENCING = threading.RLock()


def is_model_folder(name: str) -> bool:
    """Whether the name is a folder that MLflow, transformers or timm saved a model in."""
    return any((Path(name).expanduser() / file).is_file() for file in ("MLmodel", "config.json"))


def fetch(name: str, weights: str | None, *, is_verified: bool = False) -> Published:
    """The named model, with its published weights or those of ``file`` or ``file#selector``."""
    try:
        # Initialising layers draws random numbers, which are not ours to use up.
        with _silence(), torch.random.fork_rng(devices=[]):
            tensors = Weights.read(weights, is_verified=is_verified) if weights else None
            return _from_source(name, tensors)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load the model {redact(name)!r} ({one_line(error)}); model takes a timm name, "
            "a torchvision architecture, a Hugging Face name or folder, or an MLflow model URI"
        ) from error


def describe(module: nn.Module) -> Published:
    """What a live network says about itself. Nothing is downloaded, and nothing in it changes."""
    # A model of transformers cannot exist unless the library is loaded.
    modelling = sys.modules.get("transformers.modeling_utils")
    if modelling and isinstance(module, modelling.PreTrainedModel):
        with _silence():
            return describe_transformers(module)
    if getattr(module, "pretrained_cfg", None):
        return _describe_timm(module)
    return Published(module, None, None, None, None, digest_code(module))


@contextmanager
def _silence() -> Iterator[None]:
    """Holds back the libraries' bars and warnings: a line for every retry or missing token."""
    from huggingface_hub import utils as hub

    with _SILENCING, warnings.catch_warnings(action="ignore"):
        threshold, had_bars = logging.root.manager.disable, not hub.are_progress_bars_disabled()
        # A logger's level would not do, since each library sets its own when it is imported.
        logging.disable(max(threshold, logging.WARNING))
        if had_bars:
            hub.disable_progress_bars()
        try:
            yield
        finally:
            logging.disable(threshold)
            if had_bars:
                hub.enable_progress_bars()


def _from_source(name: str, weights: Weights | None) -> Published:
    if is_mlflow_model(name):
        return _with_weights(from_mlflow(name), weights)
    if name == DIGITS_CNN:
        return _with_weights(digits_cnn(), weights)
    from huggingface_hub import hf_hub_download
    from torchvision import models

    if name == DEFAULT_MODEL or name in models.list_models(models):
        return _with_weights(_from_torchvision(name, pretrained=not weights), weights)
    if is_model_folder(name):
        location, revision = str(Path(name).expanduser()), ""
        timm_name, config = f"local-dir:{location}", Path(location, "config.json")
    elif Path(name).expanduser().is_dir() and name.startswith(("/", ".", "~")):
        raise InputError(f"the folder {name} holds no MLmodel or config.json")
    elif name.startswith("timm/") or "/" not in name or ":" in name:
        return _from_timm(name.removeprefix("timm/"), weights)
    else:
        location, _, revision = name.partition("@")
        timm_name = f"hf-hub:{name}"
        config = Path(hf_hub_download(location, "config.json", revision=revision or None))
    # transformers writes "architectures".
    if "architecture" in json.loads(config.read_bytes()):
        return _from_timm(timm_name, weights)
    return from_transformers(location, revision or None, weights)


def _with_weights(published: Published, weights: Weights | None) -> Published:
    if weights and weights.load_into(published.network):
        return replace(published, class_names=None)
    return published


def _from_torchvision(name: str, *, pretrained: bool) -> Published:
    from huggingface_hub import hf_hub_download
    from torchvision import models

    if name == DEFAULT_MODEL:
        # timm's class has three ReLU modules a block; torchvision's has the paper's 17 layers.
        network, weights = models.resnet50(), models.ResNet50_Weights.IMAGENET1K_V1
        if pretrained:
            load_weights(network, hf_hub_download(name, "model.safetensors"))
    elif name in ("googlenet", "inception_v3") and not pretrained:
        raise InputError(
            f"a weights file does not say whether {name} had transform_input on; give an "
            "MLflow model"
        )
    else:
        weights = models.get_model_weights(name)["DEFAULT"]
        network = models.get_model(name, weights=weights if pretrained else None, progress=False)
    transform = weights.transforms()
    (size,), (resize,) = transform.crop_size, transform.resize_size
    framing = Framing(
        height=size,
        width=size,
        resize=(resize, resize),
        interpolation=transform.interpolation.value,
    )
    mean, std = tuple(transform.mean), tuple(transform.std)
    return Published(network.eval(), framing, mean, std, None, digest(name))


def _from_timm(name: str, weights: Weights | None) -> Published:
    import timm

    network = timm.create_model(name, pretrained=not weights).eval()
    return _with_weights(_describe_timm(network), weights)


def _describe_timm(network: Any) -> Published:
    import timm.data

    config = timm.data.resolve_model_data_config(network)
    # A transformer that is built for another size keeps the published configuration.
    built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
    is_fixed = network.pretrained_cfg.get("fixed_input_size")
    if is_fixed and isinstance(network, timm.models.VisionTransformer) and built_for:
        config["input_size"] = (config["input_size"][0], *built_for)
    names = network.pretrained_cfg.get("label_names")
    names_fit = isinstance(names, list) and len(names) == getattr(network, "num_classes", None)
    class_names = names if names_fit else None
    channels = config["input_size"][0]
    mean, std = tuple(config["mean"]), tuple(config["std"])
    # So does a network that is built with other channels.
    stem = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    built_with = getattr(network, "in_chans", stem.in_channels if stem else channels)
    if channels not in (1, 3) or built_with != channels:
        return Published(network, None, None, None, class_names, digest_code(network))
    return Published(network, _timm_framing(config), mean, std, class_names, digest_code(network))


def _timm_framing(config: dict[str, Any]) -> Framing:
    """The steps of ``timm.data.create_transform`` for evaluation."""
    channels, height, width = config["input_size"]
    ratio = config["crop_pct"]
    colour = [round(255 * value) for value in config["mean"]] * (3 // len(config["mean"]))
    return Framing(
        height=height,
        width=width,
        resize=(math.floor(height / ratio), math.floor(width / ratio)),
        channels=channels,
        mode=config["crop_mode"],
        interpolation=config["interpolation"],
        rounding="torchvision",
        fill=tuple(colour) if config["crop_mode"] == "border" else (0, 0, 0),
        crop_ratio=ratio,
    )
