"""The gradients of the two penalties, compiled. ``remedies.py`` defines the penalties."""

import numpy as np

from bitexp.models.stack.compiling import compiled, f32
from bitexp.models.stack.lanes import LANES
from bitexp.models.stack.remedies import VARIANCE_FLOOR


@compiled
def add_l1_gradient(
    gradient: np.ndarray, weights: np.ndarray, pixels: int, strength: float
) -> None:
    """For the first layer's blocks, each of which ends in a row of biases that go free."""
    for start in range(0, len(weights), (pixels + 1) * LANES):
        block, own = weights[start:], gradient[start:]
        for j in range(pixels * LANES):
            own[j] += f32(strength) * (f32(block[j] > 0) - f32(block[j] < 0))


@compiled
def add_smearing_gradient(
    deltas: np.ndarray,
    hidden: np.ndarray,
    labels: np.ndarray,
    classes: int,
    width: int,
    strength: float,
) -> None:
    """Adds the derivatives by a whole batch's ``[image, unit]`` hidden values."""
    count, stride = len(labels), hidden.shape[1]
    sums, members = np.zeros((classes, stride), np.float32), np.zeros(classes, np.float32)
    squares = np.zeros(stride, np.float32)
    for i in range(count):
        members[labels[i]] += 1
        row, own_class = hidden[i], sums[labels[i]]
        for unit in range(stride):
            own_class[unit] += row[unit]
            squares[unit] += row[unit] * row[unit]
    # The derivative is a slope for each unit times its value, plus an offset for each class.
    slopes, offsets = np.zeros_like(squares), np.zeros_like(sums)
    for unit in range(width):
        mean = between = 0.0
        for c in range(classes):
            mean += sums[c, unit] / count
        for c in range(classes):
            offsets[c, unit] = sums[c, unit] / max(members[c], 1) - mean
            between += offsets[c, unit] ** 2 * members[c] / count
        total = squares[unit] / count - mean * mean + VARIANCE_FLOOR
        factor = 2 * strength / (width * count * total)
        slopes[unit] = factor * between / total
        for c in range(classes):
            offsets[c, unit] = -factor * offsets[c, unit] - slopes[unit] * mean
    for i in range(count):
        row, own, offset = hidden[i], deltas[i], offsets[labels[i]]
        for unit in range(stride):
            own[unit] += slopes[unit] * row[unit] + offset[unit]
