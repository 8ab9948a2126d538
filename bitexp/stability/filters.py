"""Filters of ``[image, channel, row, column]`` grey levels, held as floats.

They use arithmetic on single pixels alone, so an image's result never depends on its batch mates,
as a convolution's can.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# Brightness, red against blue, and green against both: orthonormal, so white noise stays white.
_OPPONENT_COLOURS = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
_FINE_SIGMA, _COARSE_SIGMA, _NEIGHBOURHOOD_SIGMA = 0.8, 2.0, 1.5


def blurred(levels: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur that reaches three sigmas, and repeats the edge beyond the image."""
    reach = int(3 * sigma + 0.5)
    weights = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-reach, reach + 1)]
    result = functional.pad(levels, (reach,) * 4, mode="replicate")
    for axis in (2, 3):
        padded, length = result, levels.shape[axis]
        result = torch.zeros_like(padded.narrow(axis, 0, length))
        for start, weight in enumerate(weights):
            result += padded.narrow(axis, start, length) * (weight / sum(weights))
    return result


def mixed_colours(levels: Tensor, matrix: Tensor) -> Tensor:
    """Each pixel's colour multiplied by a 3 x 3 matrix. Grey images are left as they are."""
    if levels.shape[1] == 1:
        return levels
    columns = matrix.to(levels).T[:, :, None, None]
    red, green, blue = levels.split(1, dim=1)
    return columns[0] * red + columns[1] * green + columns[2] * blue


def denoised(levels: Tensor, noise: float) -> Tensor:
    """A local Wiener filter in two bands, for noise of about ``noise`` grey levels.

    It removes faint detail, which is where a small attack lies, and keeps edges and texture.
    """
    colours = mixed_colours(levels, _OPPONENT_COLOURS)
    fine, coarse = blurred(colours, _FINE_SIGMA), blurred(colours, _COARSE_SIGMA)
    kept = colours
    for band, band_noise in ((colours - fine, noise), (fine - coarse, noise / 2)):
        power = blurred(band.square(), _NEIGHBOURHOOD_SIGMA)
        kept = kept - band * band_noise**2 / (band_noise**2 + power)
    return mixed_colours(kept, _OPPONENT_COLOURS.T).clamp(0, 255)
