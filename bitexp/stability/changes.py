"""Small changes to images: harmless ones to train on, and the copies that the detector makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitexp.errors import InputError
from bitexp.stability.filters import blurred, denoised
from bitexp.stability.jpeg import compressed

Change = Callable[[Tensor, Sequence[int]], Tensor]


def as_levels(images: Tensor) -> Tensor:
    """8-bit ``[image, channel, row, column]`` pictures as floats from 0 to 255."""
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(
            "the stability detector takes 8-bit images of shape (images, 1 or 3 channels, height, "
            f"width), got {images.dtype} of shape {tuple(images.shape)}"
        )
    return images.float()


@dataclass(frozen=True, kw_only=True)
class Copies:
    """The copies that an image is compared with. Each costs a forward pass.

    JPEG removes much of an attack but disturbs a clean image too. The denoiser, whose ``noise`` is
    in grey levels, removes only a faint attack and hardly disturbs a clean image.
    """

    jpeg_quality: int = 60
    noise: float = 3.0

    def of(self, levels: Tensor) -> list[Tensor]:
        """The copies of grey levels held as floats. They have gradients if the levels do."""
        return [compressed(levels, self.jpeg_quality), denoised(levels, self.noise)]


# What a new detector uses. A stored one has its own.
COPIES = Copies()


def _noisy(levels: Tensor, random: np.random.Generator) -> Tensor:
    size = int(random.integers(1, 8, endpoint=True))
    is_signs = random.random() < 0.5
    draws = torch.from_numpy(random.uniform(-1, 1, levels.shape)).to(levels)
    return levels + size * (draws.sign() if is_signs else draws)


def _blurred(levels: Tensor, random: np.random.Generator) -> Tensor:
    return blurred(levels, random.uniform(0.4, 1.2))


def _compressed(levels: Tensor, random: np.random.Generator) -> Tensor:
    return compressed(levels, int(random.integers(50, 95, endpoint=True)))


def _for_each_image(change: Callable[[Tensor, np.random.Generator], Tensor]) -> Change:
    def change_all(images: Tensor, seeds: Sequence[int]) -> Tensor:
        changed = [
            change(levels[None], np.random.default_rng(seed))
            for levels, seed in zip(as_levels(images), seeds, strict=True)
        ]
        return torch.cat(changed).round().clamp(0, 255).to(torch.uint8)

    return change_all


# Each takes 8-bit images and a seed for each, from which it draws that image's strength.
HARMLESS: dict[str, Change] = {
    "noise": _for_each_image(_noisy),
    "blur": _for_each_image(_blurred),
    "jpeg": _for_each_image(_compressed),
}
