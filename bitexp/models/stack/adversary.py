"""The first layer under adversarial training, compiled. An attacked image is not sparse.

Weights and gradients lie in the kernel's blocks, ``[block, pixel, lane]``.
"""

from typing import NamedTuple

import numpy as np

from bitexp.models.stack.compiling import aligned, compiled, f32, inlined, padded
from bitexp.models.stack.lanes import LANES, item, load, multiply_add, store, zeros
from bitexp.models.stack.rules import mask_draw

# Eight running sums keep both multiply-add units of a core busy. Buffers have room for the last
# group of rows to be whole.
ROWS_AT_ONCE = 8


class Attacked(NamedTuple):
    """A tile's attacked grey levels as ``[image, stride]``, with the bias after the pixels.

    ``by_unit`` is the first layer's weights as ``[unit, stride]``.
    """

    levels: np.ndarray
    by_unit: np.ndarray
    pixels: int
    stride: int
    width: int


@compiled
def room_for_attacks(tile: int, pixels: int, width: int) -> Attacked:
    """Zeroed buffers for a tile of so many images."""
    stride = padded(pixels + 1, LANES)
    levels = aligned(padded(tile, ROWS_AT_ONCE) * stride)
    return Attacked(levels, aligned(width * stride), pixels, stride, width)


@inlined
def _add_product(
    left: np.ndarray,
    left_steps: tuple,
    right: np.ndarray,
    right_step: int,
    out: np.ndarray,
    out_step: int,
    rows: int,
    depth: int,
) -> None:
    """Adds ``[rows, depth]`` times ``[depth, 16]`` to ``[rows, 16]``, each with its own steps."""
    down, along = left_steps
    for row in range(0, rows, ROWS_AT_ONCE):
        a = b = c = d = e = f = g = h = zeros()
        for k in range(depth):
            lanes, at = load(right, k * right_step), row * down + k * along
            a = multiply_add(item(left, at), lanes, a)
            b = multiply_add(item(left, at + down), lanes, b)
            c = multiply_add(item(left, at + 2 * down), lanes, c)
            d = multiply_add(item(left, at + 3 * down), lanes, d)
            e = multiply_add(item(left, at + 4 * down), lanes, e)
            f = multiply_add(item(left, at + 5 * down), lanes, f)
            g = multiply_add(item(left, at + 6 * down), lanes, g)
            h = multiply_add(item(left, at + 7 * down), lanes, h)
        at = row * out_step
        for sums in (a, b, c, d, e, f, g, h):
            store(out, at, load(out, at) + sums)
            at += out_step


@compiled
def take_weights(attacked: Attacked, weights: np.ndarray) -> None:
    """Copies the first layer's weights, which must be done after each update."""
    for unit in range(attacked.width):
        row = attacked.by_unit[unit * attacked.stride :]
        column = weights[unit // LANES * (attacked.pixels + 1) * LANES + unit % LANES :]
        for pixel in range(attacked.pixels):
            row[pixel] = column[pixel * LANES]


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
    levels, by_unit, pixels, stride, width = attacked
    size, steps = f32(255 * epsilon), (delta_stride, np.int64(1))
    for first in range(0, len(order), ROWS_AT_ONCE):
        # A few images at a time stay in the fastest cache, from gradient to step.
        some, slopes = levels[first * stride :], deltas[first * delta_stride :]
        some[: ROWS_AT_ONCE * stride] = 0
        count = min(ROWS_AT_ONCE, len(order) - first)
        for at in range(0, pixels, LANES):
            _add_product(slopes, steps, by_unit[at:], stride, some[at:], stride, count, width)
        for i in range(first, first + count):
            row, clean = levels[i * stride :], images[order[i]]
            for pixel in range(pixels):
                sign = f32(row[pixel] > 0) - f32(row[pixel] < 0)
                row[pixel] = min(max(f32(clean[pixel]) + size * sign, f32(0)), f32(255))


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
def hidden_sums(
    attacked: Attacked, weights: np.ndarray, count: int, out: np.ndarray, out_stride: int
) -> None:
    """The first layer's sums for ``count`` attacked images."""
    inputs, steps = attacked.pixels + 1, (attacked.stride, np.int64(1))
    out[:] = 0
    for unit in range(0, attacked.width, LANES):
        block = weights[unit * inputs :]
        _add_product(attacked.levels, steps, block, LANES, out[unit:], out_stride, count, inputs)


@compiled
def add_gradient(
    attacked: Attacked, gradient: np.ndarray, count: int, deltas: np.ndarray, delta_stride: int
) -> None:
    """Adds the first layer's gradient on ``count`` attacked images."""
    inputs, steps = attacked.pixels + 1, (np.int64(1), attacked.stride)
    for unit in range(0, attacked.width, LANES):
        block = gradient[unit * inputs :]
        _add_product(
            attacked.levels, steps, deltas[unit:], delta_stride, block, LANES, inputs, count
        )
