"""Published networks and real photographs, for the commands that measure quality."""

import timm
import torch
from PIL import Image

RESNET_50 = "resnet50.tv_in1k"
_SUFFIXES = {".jpg", ".jpeg", ".png"}


def network_and_transform(name):
    """A timm model with its own preprocessing."""
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network, transform


def image_files(folder):
    """Every photograph under a folder, in a fixed order."""
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)


def load(paths, transform):
    """The photographs as one batch."""
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
