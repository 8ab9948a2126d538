"""Bits, latent embeddings and logits from one forward pass."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.bits.packed import Bits
from bitexp.borrow import as_input, as_logits, as_tensor, batches, evaluating
from bitexp.errors import InputError
from bitexp.models.calls import Address, StopForward, Watch, trace
from bitexp.models.folding import optimised
from bitexp.models.taps import Latent, Tap, choose_taps, find_taps

# Folding costs a few forward passes, which a handful of images cannot repay.
_FOLD_FROM = 16


@dataclass(frozen=True)
class Features:
    """``bits`` follows the taps. The rest is empty unless a latent was asked for."""

    bits: list[Bits]
    latent: np.ndarray
    logits: np.ndarray


def units(values: Tensor) -> np.ndarray:
    """Activations as ``[image, unit]``. A feature map's units are its channels' means."""
    pooled = values.mean(dim=(2, 3)) if values.ndim == 4 else values.flatten(1)
    return pooled.detach().to("cpu", torch.float32, copy=True).numpy()


def capture(
    model: nn.Module, batch: Tensor, taps: Sequence[Tap], latent: Latent | None = None
) -> Features:
    """Packs each tap as it fires. Without a ``latent`` to read, it stops after the last tap."""
    wanted = {tap.address for tap in taps}
    bits: dict[Address, Bits] = {}
    embeddings = []

    def observe(address: Address, _: Any, args: tuple, __: Any, result: Tensor) -> None:
        if address in wanted:
            bits[address] = Bits.from_activations(result)
            if latent is None and len(bits) == len(wanted):
                raise StopForward
        if latent and address == latent.address:
            embeddings.append(units(args[0] if latent.is_input else result))

    inputs, logits = as_input(model, batch), None
    with evaluating(model), torch.no_grad(), suppress(StopForward), Watch(observe):
        logits = model(inputs)
    for tap in taps:
        if tap.address not in bits or bits[tap.address].shape != (len(batch), tap.size):
            raise InputError(f"the layer {tap.name} did not fire with {tap.size} values an image")
    packed = [bits[tap.address] for tap in taps]
    if latent is None:
        return Features(packed, np.empty((len(batch), 0)), np.empty((len(batch), 0)))
    if not embeddings:
        raise InputError(f"the model did not compute {latent.name}")
    if not as_logits(logits).isfinite().all():
        raise InputError("the model's outputs hold NaN or infinity")
    return Features(packed, embeddings[0], units(as_logits(logits)))


def extract(
    model: nn.Module, images: Tensor, taps: Sequence[Tap], latent: Latent | None = None
) -> Features:
    """``capture`` for any number of images."""
    bits = [Bits.zeros(len(images), tap.size) for tap in taps]
    latents, logits = [], []
    for span in batches(model, images):
        features = capture(model, images[span], taps, latent)
        for whole, part in zip(bits, features.bits, strict=True):
            whole.packed[span] = part.packed
        latents.append(features.latent)
        logits.append(features.logits)
    return Features(bits, np.concatenate(latents), np.concatenate(logits))


def extract_bits(
    model: nn.Module, images: Any, layers: str | int | Iterable[str | int] = "all"
) -> dict[str, Bits]:
    """Layer name -> the packed bits (activation > 0) of each image.

    ``images`` are what the model takes; 8-bit ones are scaled to [0, 1]. ``layers`` takes
    positions, ranges, names, ``last`` or ``all``. The model is left as it was.
    """
    pixels = as_tensor(images)
    if pixels.is_floating_point() and pixels.numel() and not pixels.sum().isfinite():
        raise InputError("the images hold NaN or infinity")
    wanted = str(layers).split(",") if isinstance(layers, str | int) else layers
    taps = choose_taps(find_taps(trace(model, pixels)), wanted)
    fast = optimised(model, pixels) if len(pixels) >= _FOLD_FROM else model
    bits = extract(fast, pixels, taps).bits
    return {tap.name: layer for tap, layer in zip(taps, bits, strict=True)}
