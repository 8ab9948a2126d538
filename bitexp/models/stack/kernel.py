"""One pass of one network over sparse images, compiled.

Weights lie in blocks of 16 output units, ``[block, input, lane]``, with the bias as a last input,
so one input's weights are one vector and one block fits the L1 cache. All three products of a step
are then the same two loops over (row, value) entries.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from bitexp.models.stack.lanes import (
    LANES,
    compress,
    item,
    load,
    multiply_add,
    prefetch,
    store,
    zeros,
)
from bitexp.models.stack.rules import adam, bias_corrections, mask_draw

compiled = njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
f32 = np.float32
UNROLL = 4
_TILE = 250
_LOOKAHEAD = 4


class SparseImages(NamedTuple):
    """Non-zero pixels, each image padded with zeros to whole vectors.

    An entry is the float32 of the grey level, whose low 16 bits are free and hold the position.
    """

    entries: np.ndarray
    starts: np.ndarray
    labels: np.ndarray
    pixels: int
    classes: int


class Pass(NamedTuple):
    """A network's settings in the types that the kernel takes. A threshold of 0 drops nothing."""

    width: int
    sigmoid: bool
    off_target: float
    input_threshold: int
    hidden_threshold: int
    keep_scale: float
    batch_size: int
    learning_rate: float
    weight_decay: float


@compiled
def padded(count: int, multiple: int) -> int:
    """The count, rounded up to a multiple."""
    return (count + multiple - 1) // multiple * multiple


@compiled
def sparse_entries(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``entries`` and ``starts`` of ``SparseImages``, from ``[image, pixel]`` grey levels."""
    starts = np.zeros(len(images) + 1, np.int64)
    for i in range(len(images)):
        starts[i + 1] = starts[i] + padded(int(np.count_nonzero(images[i])), LANES)
    entries = np.zeros(starts[-1] + 1, np.uint32)
    levels = np.arange(256).astype(np.float32).view(np.uint32)
    for i in range(len(images)):
        at = starts[i]
        for pixel in range(images.shape[1]):
            if images[i, pixel]:
                entries[at] = levels[images[i, pixel]] | pixel
                at += 1
    return entries, starts


@compiled
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(size + LANES, np.float32)
    skip = (64 - np.int64(spare.ctypes.data) % 64) % 64 // 4
    return spare[skip : skip + size]


class _Entries(NamedTuple):
    """A tile's inputs to one product. Each image's count is a multiple of ``UNROLL``."""

    rows: np.ndarray
    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


@compiled
def _dense_entries(stride: int, count: int) -> _Entries:
    rows = (np.arange(_TILE * stride) % stride * LANES).astype(np.uint32)
    starts = np.arange(_TILE) * stride
    return _Entries(rows, aligned(_TILE * stride), starts, starts + count)


@compiled
def _drop_pixels(
    data: SparseImages,
    order: np.ndarray,
    keys: np.ndarray,
    threshold: int,
    bias: float,
    out: _Entries,
) -> None:
    entries, starts, rows, values = data.entries, data.starts, out.rows, out.values
    at = 0
    for i in range(len(order)):
        ahead = order[min(i + _LOOKAHEAD, len(order) - 1)]
        for j in range(starts[ahead], starts[ahead + 1], LANES):
            prefetch(entries, j)
        out.starts[i], key = at, keys[i]
        for j in range(starts[order[i]], starts[order[i] + 1], LANES):
            some = load(entries, j)
            kept, count = compress(some, mask_draw(some & 0xFFFF, key), threshold)
            store(rows, at, (kept & 0xFFFF) * LANES)
            store(values, at, kept & 0xFFFF0000)
            at += count
        store(rows, at, zeros())
        store(values, at, zeros())
        rows[at], values[at] = data.pixels * LANES, bias
        out.stops[i] = at = padded(at + 1, UNROLL)


@compiled
def _product(weights: np.ndarray, blocks: int, x: _Entries, count: int, out: np.ndarray) -> None:
    rows, values, starts, stops = x
    stride = len(out) // _TILE
    for block in range(blocks):
        w = weights[block * (len(weights) // blocks) :]
        for i in range(count):
            a = b = c = d = zeros()
            j, stop = starts[i], stops[i]
            while j < stop:
                a = multiply_add(item(values, j), load(w, item(rows, j)), a)
                b = multiply_add(item(values, j + 1), load(w, item(rows, j + 1)), b)
                c = multiply_add(item(values, j + 2), load(w, item(rows, j + 2)), c)
                d = multiply_add(item(values, j + 3), load(w, item(rows, j + 3)), d)
                j += UNROLL
            store(out, i * stride + block * LANES, (a + b) + (c + d))


@compiled
def _add_gradient(
    gradient: np.ndarray, blocks: int, x: _Entries, count: int, deltas: np.ndarray
) -> None:
    rows, values, starts, stops = x
    stride = len(deltas) // _TILE
    for block in range(blocks):
        g = gradient[block * (len(gradient) // blocks) :]
        for i in range(count):
            delta = load(deltas, i * stride + block * LANES)
            j, stop = starts[i], stops[i]
            while j < stop:
                for u in range(UNROLL):
                    row = item(rows, j + u)
                    store(g, row, multiply_add(item(values, j + u), delta, load(g, row)))
                j += UNROLL


@compiled
def _tanh(x: np.float32) -> np.float32:
    """A Pade approximant at x / 4, doubled twice: within 3e-7, and unlike libm's it vectorises."""
    y = min(max(x, f32(-9)), f32(9)) * f32(0.25)
    s = y * y
    n = y * (f32(1) + s * (f32(5 / 39) + s * (f32(2 / 715) + s * f32(1 / 135135))))
    d = f32(1) + s * (f32(6 / 13) + s * (f32(10 / 429) + s * f32(4 / 19305)))
    n, d = f32(2) * n * d, d * d + n * n
    return f32(2) * n * d / (d * d + n * n)


@compiled
def _activate_hidden(
    hidden: np.ndarray, slopes: np.ndarray, keys: np.ndarray, scale: np.float32, how: Pass
) -> None:
    """Turns sums into activations, and leaves in ``slopes`` their derivatives by the sums."""
    stride = len(hidden) // _TILE
    for j in range(len(keys) * stride):
        hidden[j] = value = _tanh(hidden[j] * scale)
        slopes[j] = (f32(1) - value * value) * scale
    if how.hidden_threshold:
        for i in range(len(keys)):
            row, row_slopes, key = hidden[i * stride :], slopes[i * stride :], np.int64(keys[i])
            for unit in range(how.width):
                factor = f32(how.keep_scale) * f32(mask_draw(unit, key) >= how.hidden_threshold)
                row[unit] *= factor
                row_slopes[unit] *= factor
    for i in range(len(keys)):
        hidden[i * stride + how.width] = 1
        slopes[i * stride + how.width] = 0


@compiled
def _output_deltas(
    outputs: np.ndarray, targets: np.ndarray, used: np.ndarray, count: int, scale: float, how: Pass
) -> float:
    """Replaces outputs by the loss's derivatives by their sums; returns the squared error."""
    total = f32(0)
    for j in range(count):
        value = outputs[j]
        error = (value - targets[j]) * used[j]
        total += error * error
        slope = value * (f32(1) - value) if how.sigmoid else f32(1) - value * value
        outputs[j] = error * slope * f32(scale)
    return float(total)


@compiled
def _update(state: np.ndarray, gradient: np.ndarray, step: int, how: Pass) -> None:
    first, second = bias_corrections(np.float64(step))
    decay, size, unbias = f32(how.weight_decay), f32(how.learning_rate * first), f32(second)
    weights, means, squares = state[0], state[1], state[2]
    for j in range(len(gradient)):
        weights[j], means[j], squares[j] = adam(
            weights[j], means[j], squares[j], gradient[j], decay, size, unbias
        )
        gradient[j] = 0


@compiled
def run_pass(
    data: SparseImages,
    how: Pass,
    state: np.ndarray,
    order: np.ndarray,
    keys: np.ndarray,
    step: int,
    results: np.ndarray,
) -> float:
    """Runs the images in order, with the masks of their keys.

    With empty ``results`` it trains, taking ``step`` steps as done, and returns the mean loss.
    Otherwise it fills ``results`` with the outputs. ``state`` holds the weights and Adam's moments.
    """
    width, classes = how.width, data.classes
    hidden_blocks, output_blocks = padded(width, LANES) // LANES, padded(classes, LANES) // LANES
    hidden_rows, output_rows = padded(width + 1, UNROLL), padded(classes, UNROLL)
    hidden_stride, output_stride = padded(width + 1, LANES), output_blocks * LANES
    split = hidden_blocks * (data.pixels + 1) * LANES
    first, second = state[0, :split], state[0, split:]
    gradient, back = aligned(state.shape[1]), aligned(hidden_blocks * output_rows * LANES)

    room = _TILE * (data.pixels + UNROLL) + 2 * LANES
    bounds = np.empty((2, _TILE), np.int64)
    pixels = _Entries(np.empty(room, np.uint32), np.empty(room, np.float32), bounds[0], bounds[1])
    hidden = _dense_entries(hidden_stride, hidden_rows)
    output = _dense_entries(output_stride, output_rows)
    slopes, deltas = aligned(len(hidden.values)), aligned(len(hidden.values))
    outputs, targets = output.values, aligned(len(output.values))
    used = (np.arange(len(outputs)) % output_stride < classes).astype(np.float32)
    # Pixels stay whole grey levels; their scale is applied to the sums, and the bias undoes it.
    scale = f32((how.keep_scale if how.input_threshold else 1.0) / 255)

    loss = 0.0
    for batch in range(0, len(order), how.batch_size):
        end = min(batch + how.batch_size, len(order))
        for unit in range(width):
            for c in range(classes):
                source = (c // LANES * hidden_rows + unit) * LANES + c % LANES
                back[(unit // LANES * output_rows + c) * LANES + unit % LANES] = second[source]
        for start in range(batch, end, _TILE):
            count = min(_TILE, end - start)
            images, masks = order[start : start + count], keys[start : start + count]
            _drop_pixels(data, images, masks, how.input_threshold, 1 / float(scale), pixels)
            _product(first, hidden_blocks, pixels, count, hidden.values)
            _activate_hidden(hidden.values, slopes, masks, scale, how)
            _product(second, output_blocks, hidden, count, outputs)
            half, shift = (f32(0.5), f32(0.5)) if how.sigmoid else (f32(1), f32(0))
            for j in range(count * output_stride):
                outputs[j] = _tanh(outputs[j] * half) * half + shift
            if len(results):
                for i in range(count):
                    for c in range(classes):
                        results[start + i, c] = outputs[i * output_stride + c]
                continue
            targets[:] = how.off_target
            for i in range(count):
                targets[i * output_stride + data.labels[images[i]]] = 1
            mean = 2 / ((end - batch) * classes)
            loss += _output_deltas(outputs, targets, used, count * output_stride, mean, how)
            _add_gradient(gradient[split:], output_blocks, hidden, count, outputs)
            _product(back, hidden_blocks, output, count, deltas)
            for j in range(count * hidden_stride):
                deltas[j] *= slopes[j]
            _add_gradient(gradient[:split], hidden_blocks, pixels, count, deltas)
        if not len(results):
            step += 1
            _update(state, gradient, step, how)
    return loss / (len(order) * classes)
