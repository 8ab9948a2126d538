"""A small network for digits, which comes with bitexp so that a tour needs no download.

Its weights were trained on MNIST's 10,000 test images. ``mnist-5k`` is drawn from MNIST's training
images, so the network has seen none of it. ``projects/digits_cnn.py`` trains it again.
"""

from collections import OrderedDict
from importlib.resources import files

from safetensors.torch import load
from torch import nn

from bitexp.data.framing import Framing
from bitexp.models.published import Published
from bitexp.store import digest

DIGITS_CNN = "digits-cnn"
# The channels and the stride of each convolution.
_STAGES = ((8, 1), (16, 2), (16, 1), (32, 2), (32, 1), (48, 2))


def untrained() -> nn.Sequential:
    """Six convolutions with ReLUs, a mean over places and a linear layer, for 28 x 28 pixels."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = 1
    for number, (width, stride) in enumerate(_STAGES, 1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        layers[f"norm{number}"], layers[f"relu{number}"] = nn.BatchNorm2d(width), nn.ReLU()
        channels = width
    layers |= {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(channels, 10),
    }
    return nn.Sequential(layers)


def digits_cnn() -> Published:
    """The trained network, which takes grey pixels in [0, 1]."""
    network = untrained().eval()
    network.load_state_dict(
        load(files("bitexp.models").joinpath("digits_cnn.safetensors").read_bytes())
    )
    return Published(network, Framing.plain(28, 28, 1), (0.0,), (1.0,), None, digest(DIGITS_CNN))
