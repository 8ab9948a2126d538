"""JPEG compression, and a smooth stand-in that gives it a gradient."""

import io

import numpy as np
import torch
from PIL import Image
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional

from bitexp.stability.filters import mixed_colours

_BLOCK = 8
_COSINES = torch.from_numpy(dct(np.eye(_BLOCK), axis=0, norm="ortho")).float()
_TO_LUMA_AND_CHROMA = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)


def compressed(levels: Tensor, quality: int) -> Tensor:
    """Grey levels, held as floats, after Pillow has saved them as JPEG files and read them back.

    The values are exact. If the levels require a gradient, it is that of ``smoothly_compressed``.
    """
    pictures = levels.detach().round().to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
    decoded = [np.atleast_3d(np.asarray(_reopened(picture, quality))) for picture in pictures]
    exact = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(levels)
    if not levels.requires_grad:
        return exact
    smooth = smoothly_compressed(levels, quality)
    return exact + (smooth - smooth.detach())


def smoothly_compressed(levels: Tensor, quality: int) -> Tensor:
    """JPEG's steps, but small coefficients fade to zero and large ones are not rounded."""
    tables = _reopened(np.zeros((1, 1, 3), np.uint8), quality).quantization  # type: ignore[attr-defined]
    luma_steps, chroma_steps = levels.new_tensor([tables[0], tables[1]]).view(2, _BLOCK, _BLOCK)
    height, width = levels.shape[2:]
    padding = 0, -width % (2 * _BLOCK), 0, -height % (2 * _BLOCK)
    padded = functional.pad(levels - 128, padding, mode="replicate")
    planes = mixed_colours(padded, _TO_LUMA_AND_CHROMA)
    kept = [_faded(planes[:, :1], luma_steps)]
    if levels.shape[1] > 1:
        chroma = _faded(functional.avg_pool2d(planes[:, 1:], 2), chroma_steps)
        kept.append(functional.interpolate(chroma, scale_factor=2, mode="bilinear"))
    restored = mixed_colours(torch.cat(kept, dim=1), _TO_LUMA_AND_CHROMA.inverse())
    return restored[:, :, :height, :width] + 128


def _reopened(picture: np.ndarray, quality: int) -> Image.Image:
    file = io.BytesIO()
    is_grey = picture.shape[2] == 1
    Image.fromarray(picture[:, :, 0] if is_grey else picture).save(file, "JPEG", quality=quality)
    return Image.open(file)


def _faded(planes: Tensor, steps: Tensor) -> Tensor:
    cosines = _COSINES.to(planes)
    blocks = planes.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
    coefficients = cosines @ blocks @ cosines.T
    # JPEG rounds to zero whatever is below half a step.
    strength = (2 * coefficients / steps) ** 4
    blocks = cosines.T @ (coefficients * strength / (1 + strength)) @ cosines
    return blocks.transpose(3, 4).reshape(planes.shape)
