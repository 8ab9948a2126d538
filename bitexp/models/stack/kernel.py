"""One pass of one network over sparse images, compiled.

Weights lie in blocks of 16 output units, ``[block, input, lane]``, with the bias as a last input,
so one input's weights are one vector and one block fits the L1 cache. All three products of a step
are then the same two loops over (row, value) entries.
"""

from typing import NamedTuple

import numpy as np

from bitexp.models.stack import adversary, penalties
from bitexp.models.stack.compiling import aligned, compiled, f32, padded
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
from bitexp.models.stack.remedies import Remedies
from bitexp.models.stack.rules import adam, attacked_count, bias_corrections, mask_draw

UNROLL = 4
_TILE = 250
_LOOKAHEAD = 4


class SparseImages(NamedTuple):
    """Non-zero pixels, each image padded with zeros to whole vectors.

    An entry is the float32 of the grey level, whose low 16 bits are free and hold the position.
    ``levels`` are the same images whole, for attacks.
    """

    levels: np.ndarray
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


class _Entries(NamedTuple):
    """A tile's inputs to one product. Each image's count is a multiple of ``UNROLL``."""

    rows: np.ndarray
    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


@compiled
def _dense_entries(tile: int, stride: int, count: int) -> _Entries:
    rows = (np.arange(tile * stride) % stride * LANES).astype(np.uint32)
    starts = np.arange(tile) * stride
    return _Entries(rows, aligned(tile * stride), starts, starts + count)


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
    stride = len(out) // len(starts)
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
    gradient: np.ndarray, blocks: int, x: _Entries, first: int, count: int, deltas: np.ndarray
) -> None:
    rows, values, starts, stops = x
    stride = len(deltas) // len(starts)
    for block in range(blocks):
        g = gradient[block * (len(gradient) // blocks) :]
        for i in range(first, count):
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
    stride = padded(how.width + 1, LANES)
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


class _Upper(NamedTuple):
    """A tile's values above the first layer's sums, and the weights that they pass through.

    ``back`` is the second layer transposed. ``deltas`` are the loss's derivatives by the hidden
    values, and ``slopes`` those of the hidden values by their sums.
    """

    second: np.ndarray
    back: np.ndarray
    hidden: _Entries
    output: _Entries
    slopes: np.ndarray
    deltas: np.ndarray
    targets: np.ndarray
    used: np.ndarray
    classes: int


@compiled
def _room_for_upper(second: np.ndarray, tile: int, width: int, classes: int) -> _Upper:
    output_rows, output_stride = padded(classes, UNROLL), padded(classes, LANES)
    hidden = _dense_entries(tile, padded(width + 1, LANES), padded(width + 1, UNROLL))
    output = _dense_entries(tile, output_stride, output_rows)
    back = aligned(padded(width, LANES) * output_rows)
    slopes, deltas = aligned(len(hidden.values)), aligned(len(hidden.values))
    used = (np.arange(len(output.values)) % output_stride < classes).astype(np.float32)
    return _Upper(second, back, hidden, output, slopes, deltas, aligned(len(used)), used, classes)


@compiled
def _transpose_second(upper: _Upper, width: int) -> None:
    hidden_rows, output_rows = padded(width + 1, UNROLL), padded(upper.classes, UNROLL)
    second, back = upper.second, upper.back
    for unit in range(width):
        for c in range(upper.classes):
            source = (c // LANES * hidden_rows + unit) * LANES + c % LANES
            back[(unit // LANES * output_rows + c) * LANES + unit % LANES] = second[source]


@compiled
def _forward(upper: _Upper, keys: np.ndarray, scale: np.float32, how: Pass) -> None:
    """From the first layer's sums to the outputs."""
    outputs, stride = upper.output.values, padded(upper.classes, LANES)
    _activate_hidden(upper.hidden.values, upper.slopes, keys, scale, how)
    _product(upper.second, stride // LANES, upper.hidden, len(keys), outputs)
    half, shift = (f32(0.5), f32(0.5)) if how.sigmoid else (f32(1), f32(0))
    for j in range(len(keys) * stride):
        outputs[j] = _tanh(outputs[j] * half) * half + shift


@compiled
def _backward(upper: _Upper, labels: np.ndarray, batch_size: int, how: Pass) -> float:
    """From the outputs to ``deltas``; returns the squared error."""
    count, stride, targets = len(labels), padded(upper.classes, LANES), upper.targets
    targets[:] = how.off_target
    for i in range(count):
        targets[i * stride + labels[i]] = 1
    mean = 2 / (batch_size * upper.classes)
    error = _output_deltas(upper.output.values, targets, upper.used, count * stride, mean, how)
    _product(upper.back, padded(how.width, LANES) // LANES, upper.output, count, upper.deltas)
    return error


@compiled
def _through_activation(upper: _Upper, values: int) -> None:
    """Turns so many of ``deltas`` into derivatives by the first layer's sums."""
    deltas, slopes = upper.deltas, upper.slopes
    for j in range(values):
        deltas[j] *= slopes[j]


@compiled
def run_pass(
    data: SparseImages,
    how: Pass,
    remedies: Remedies | None,
    state: np.ndarray,
    order: np.ndarray,
    keys: np.ndarray,
    step: int,
    results: np.ndarray,
) -> float:
    """Runs the images in order, with the masks of their keys.

    With empty ``results`` it trains, taking ``step`` steps as done, and returns the mean error.
    Otherwise it fills ``results`` with the outputs. ``state`` holds the weights and Adam's moments.
    Where ``remedies`` is None, numba compiles none of their code.
    """
    width, classes, tile = how.width, data.classes, _TILE
    hidden_blocks, hidden_stride = padded(width, LANES) // LANES, padded(width + 1, LANES)
    output_stride, split = padded(classes, LANES), hidden_blocks * (data.pixels + 1) * LANES
    # The smearing penalty needs the statistics of a whole batch.
    if remedies is not None and remedies.smearing_penalty:
        tile = min(how.batch_size, len(order))
    room, is_attacked = tile + adversary.ROWS_AT_ONCE, False
    if remedies is not None:
        is_attacked = remedies.adversarial_epsilon > 0
        attacked = adversary.room_for_attacks(tile * is_attacked, data.pixels, width)
    first, upper = state[0, :split], _room_for_upper(state[0, split:], room, width, classes)
    sums, deltas, outputs = upper.hidden.values, upper.deltas, upper.output.values
    gradient = aligned(state.shape[1])
    most, bounds = tile * (data.pixels + UNROLL) + 2 * LANES, np.empty((2, room), np.int64)
    pixels = _Entries(np.empty(most, np.uint32), np.empty(most, np.float32), bounds[0], bounds[1])
    # Pixels stay whole grey levels; their scale is applied to the sums, and the bias undoes it.
    scale = f32((how.keep_scale if how.input_threshold else 1.0) / 255)
    bias = 1 / float(scale)

    loss = 0.0
    for batch in range(0, len(order), how.batch_size):
        end = min(batch + how.batch_size, len(order))
        _transpose_second(upper, width)
        if remedies is not None and is_attacked:
            adversary.take_weights(attacked, first)
        for start in range(batch, end, tile):
            count = min(tile, end - start)
            images, masks = order[start : start + count], keys[start : start + count]
            _drop_pixels(data, images, masks, how.input_threshold, bias, pixels)
            _product(first, hidden_blocks, pixels, count, sums)
            labels, some = data.labels[images], 0
            if remedies is not None and is_attacked:
                some = min(max(batch + attacked_count(end - batch) - start, 0), count)
                _forward(upper, masks[:some], scale, how)
                _backward(upper, labels[:some], end - batch, how)
                _through_activation(upper, some * hidden_stride)
                epsilon = remedies.adversarial_epsilon
                adversary.attack(
                    attacked, data.levels, images[:some], deltas, hidden_stride, epsilon
                )
                adversary.drop_pixels(attacked, masks[:some], how.input_threshold, bias)
                adversary.hidden_sums(attacked, some, sums, hidden_stride)
            _forward(upper, masks, scale, how)
            if len(results):
                for i in range(count):
                    for c in range(classes):
                        results[start + i, c] = outputs[i * output_stride + c]
                continue
            loss += _backward(upper, labels, end - batch, how)
            _add_gradient(gradient[split:], output_stride // LANES, upper.hidden, 0, count, outputs)
            if remedies is not None and remedies.smearing_penalty:
                by_image = deltas.reshape(room, -1), sums.reshape(room, -1)
                strength = remedies.smearing_penalty
                penalties.add_smearing_gradient(*by_image, labels, classes, width, strength)
            _through_activation(upper, count * hidden_stride)
            _add_gradient(gradient[:split], hidden_blocks, pixels, some, count, deltas)
            if remedies is not None and some:
                adversary.add_gradient(attacked, some, deltas, hidden_stride)
        if not len(results):
            if remedies is not None and is_attacked:
                adversary.give_gradient(attacked, gradient)
            if remedies is not None and remedies.l1_penalty:
                penalties.add_l1_gradient(gradient, first, data.pixels, remedies.l1_penalty)
            step += 1
            _update(state, gradient, step, how)
    return loss / (len(order) * classes)
