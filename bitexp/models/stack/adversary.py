"""The first layer under adversarial training, compiled.

An attacked image is not sparse, so here the lanes run along its pixels and none is wasted.
"""

from typing import Any, NamedTuple

import numpy as np

from bitexp.models.stack.compiling import aligned, compiled, f32, inlined, padded
from bitexp.models.stack.lanes import LANES, item, load, multiply_add, prefetch, store, total, zeros
from bitexp.models.stack.rules import mask_draw

# Ten running sums keep both multiply-add units of a core busy. Buffers have room for the last
# group of rows to be whole.
ROWS_AT_ONCE = 10
_CACHE_LINE = 64


class Attacked(NamedTuple):
    """A tile's attacked grey levels as ``[image, stride]``, with the bias after the pixels.

    ``weights`` and ``gradient`` are the first layer's, as ``[unit, stride]``.
    """

    levels: np.ndarray
    weights: np.ndarray
    gradient: np.ndarray
    pixels: int
    stride: int
    width: int


@compiled
def room_for_attacks(tile: int, pixels: int, width: int) -> Attacked:
    """Zeroed buffers for a tile of so many images."""
    stride = padded(pixels + 1, LANES)
    levels, size = (
        aligned(padded(tile, ROWS_AT_ONCE) * stride),
        padded(width, ROWS_AT_ONCE) * stride,
    )
    return Attacked(levels, aligned(size), aligned(size), pixels, stride, width)


@inlined
def _ten_sums(
    read: Any, left: np.ndarray, down: int, along: int, right: np.ndarray, step: int, depth: int
) -> tuple:
    """For each of ten rows of ``left``, the sum over k of its kth value times ``right``'s lanes.

    ``read`` takes one number from ``left``, or its lanes.
    """
    a = b = c = d = e = f = g = h = i = j = zeros()
    for k in range(depth):
        lanes, at = load(right, k * step), k * along
        a = multiply_add(read(left, at), lanes, a)
        b = multiply_add(read(left, at + down), lanes, b)
        c = multiply_add(read(left, at + 2 * down), lanes, c)
        d = multiply_add(read(left, at + 3 * down), lanes, d)
        e = multiply_add(read(left, at + 4 * down), lanes, e)
        f = multiply_add(read(left, at + 5 * down), lanes, f)
        g = multiply_add(read(left, at + 6 * down), lanes, g)
        h = multiply_add(read(left, at + 7 * down), lanes, h)
        i = multiply_add(read(left, at + 8 * down), lanes, i)
        j = multiply_add(read(left, at + 9 * down), lanes, j)
    return a, b, c, d, e, f, g, h, i, j


@compiled
def _unit_in(blocks: np.ndarray, unit: int, pixels: int) -> np.ndarray:
    """A view of one unit's values among the kernel's ``[block, input, lane]``."""
    return blocks[unit // LANES * (pixels + 1) * LANES + unit % LANES :: LANES]


@compiled
def take_weights(attacked: Attacked, blocks: np.ndarray) -> None:
    """Copies the first layer's weights, which must be done after each update."""
    for unit in range(attacked.width):
        row, own = (
            attacked.weights[unit * attacked.stride :],
            _unit_in(blocks, unit, attacked.pixels),
        )
        for pixel in range(attacked.pixels + 1):
            row[pixel] = own[pixel]


@compiled
def give_gradient(attacked: Attacked, blocks: np.ndarray) -> None:
    """Adds what ``add_gradient`` has gathered to the kernel's gradient, and starts anew."""
    for unit in range(attacked.width):
        row, own = (
            attacked.gradient[unit * attacked.stride :],
            _unit_in(blocks, unit, attacked.pixels),
        )
        for pixel in range(attacked.pixels + 1):
            own[pixel] += row[pixel]
    attacked.gradient[:] = 0


@compiled
def attack(
    attacked: Attacked,
    images: np.ndarray,
    order: np.ndarray,
    deltas: np.ndarray,
    delta_stride: int,
    epsilon: float,
) -> None:
    """FGSM on the images in ``order``, from the loss's derivatives by their hidden sums."""
    levels, weights, _, pixels, stride, width = attacked
    size, flat = f32(255 * epsilon), images.reshape(-1)
    # A few images at a time stay in the fastest cache, from their gradient to their step.
    for first in range(0, len(order), ROWS_AT_ONCE):
        some, slopes = order[first : first + ROWS_AT_ONCE], deltas[first * delta_stride :]
        for pixel in range(0, pixels, LANES):
            if pixel % _CACHE_LINE == 0:
                for image in some:
                    prefetch(flat, image * pixels + pixel)
            at = first * stride + pixel
            for sums in _ten_sums(item, slopes, delta_stride, 1, weights[pixel:], stride, width):
                store(levels, at, sums)
                at += stride
        for i in range(len(some)):
            row, clean = levels[(first + i) * stride :], flat[some[i] * pixels :]
            for pixel in range(pixels):
                step = size if row[pixel] > 0 else -size if row[pixel] < 0 else f32(0)
                row[pixel] = min(max(f32(np.int32(clean[pixel])) + step, f32(0)), f32(255))


@compiled
def drop_pixels(attacked: Attacked, keys: np.ndarray, threshold: int, bias: float) -> None:
    """Applies the masks that the clean images had, and sets the bias's input."""
    for i in range(len(keys)):
        row, key = attacked.levels[i * attacked.stride :], np.int64(keys[i])
        row[attacked.pixels] = bias
        if threshold:
            for pixel in range(attacked.pixels):
                row[pixel] *= f32(mask_draw(pixel, key) >= threshold)


@compiled
def hidden_sums(attacked: Attacked, count: int, out: np.ndarray, out_stride: int) -> None:
    """The first layer's sums for ``count`` attacked images."""
    levels, weights, _, _, stride, width = attacked
    for first in range(0, width, ROWS_AT_ONCE):
        rows = weights[first * stride :]
        for i in range(count):
            image, unit = levels[i * stride :], first
            for sums in _ten_sums(load, rows, stride, LANES, image, LANES, stride // LANES):
                if unit < width:
                    out[i * out_stride + unit] = total(sums)
                unit += 1


@compiled
def add_gradient(attacked: Attacked, count: int, deltas: np.ndarray, delta_stride: int) -> None:
    """Gathers the first layer's gradient on ``count`` attacked images."""
    levels, _, gradient, _, stride, width = attacked
    for pixel in range(0, stride, LANES):
        for unit in range(0, width, ROWS_AT_ONCE):
            at = unit * stride + pixel
            for sums in _ten_sums(
                item, deltas[unit:], 1, delta_stride, levels[pixel:], stride, count
            ):
                store(gradient, at, load(gradient, at) + sums)
                at += stride
