"""Greedy removal of nodes for one class, under each relay measure.

Both removals take the distinct joint states of the nodes with their image counts. They return the
nodes in order of removal, and the measure in bits after 0, 1, ... N removals. ``xlogx[n]`` is
n log2(n) divided by the number of images.
"""

import numpy as np
from numba import njit

compiled = njit(nogil=True, cache=True)
_TIE = 1e-12


@compiled
def _best(values: np.ndarray, remaining: np.ndarray) -> int:
    return int(np.argmax(remaining & (values >= values[remaining].max() - _TIE)))


@compiled
def _entropy(ones: int, total: int, xlogx: np.ndarray) -> float:
    return xlogx[total] - xlogx[ones] - xlogx[total - ones]


@compiled
def _slot(table: np.ndarray, names: np.ndarray, name: np.int64) -> int:
    mask = len(table) - 1
    slot = int(name & mask)
    while table[slot] >= 0 and names[table[slot]] != name:
        slot = (slot + 1) & mask
    return slot


@compiled
def _empty_table(count: int) -> np.ndarray:
    """Sparse enough that most look-ups of an absent name end at their first slot."""
    return np.full(2 ** int(np.log2(count) + 4), -1, np.int32)


@compiled
def distinct_states(
    bits: np.ndarray, flips: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows of ``[image, node]`` bits, their names, and which each image has.

    A state's name is the XOR of its set nodes' ``flips``.
    """
    table, names, distinct = _empty_table(len(bits)), np.empty(len(bits), np.int64), 0
    first, state_of = np.empty_like(names), np.empty_like(names)
    for image in range(len(bits)):
        name = np.int64(0)
        for node in range(len(flips)):
            name ^= flips[node] if bits[image, node] else 0
        slot = _slot(table, names, name)
        if table[slot] < 0:
            table[slot], names[distinct], first[distinct] = distinct, name, image
            distinct += 1
        state_of[image] = table[slot]
    return bits[first[:distinct]], names[:distinct], state_of


@compiled
def remove_by_mutual_information(
    states: np.ndarray,
    names: np.ndarray,
    flips: np.ndarray,
    totals: np.ndarray,
    positives: np.ndarray,
    xlogx: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """I(class indicator; remaining nodes).

    Removing a node merges only states that differ in that node alone, and loses information only if
    one of the two holds the class. Their names differ by that node's flip, so a state's neighbour
    is one table look-up.
    """
    count, nodes = states.shape
    names, totals, positives, rows = names.copy(), totals.copy(), positives.copy(), np.arange(count)
    order, values = np.empty(nodes, np.int64), np.zeros(nodes + 1)
    remaining, likely = np.ones(nodes, np.bool_), np.empty(nodes, np.int64)
    values[0] = _entropy(positives.sum(), totals.sum(), xlogx)
    for s in range(count):
        values[0] -= _entropy(positives[s], totals[s], xlogx)
    for step in range(nodes):
        table, distinct = _empty_table(count), 0
        for s in range(count):
            name = names[s] ^ (
                flips[order[step - 1]] * states[rows[s], order[step - 1]] if step else 0
            )
            slot = _slot(table, names, name)
            if table[slot] < 0:
                table[slot] = distinct
                names[distinct], rows[distinct] = name, rows[s]
                totals[distinct], positives[distinct] = totals[s], positives[s]
                distinct += 1
            else:
                totals[table[slot]] += totals[s]
                positives[table[slot]] += positives[s]
        count, left, candidates = distinct, np.full(nodes, values[step]), np.flatnonzero(remaining)
        for s in range(count):
            if not positives[s]:
                continue
            # Most neighbours do not exist. Sifting those out without a branch is the faster way.
            found = 0
            for node in candidates:
                likely[found] = node
                found += table[(names[s] ^ flips[node]) & (len(table) - 1)] >= 0
            for index in range(found):
                node = likely[index]
                other = table[_slot(table, names, names[s] ^ flips[node])]
                if other >= 0 and (other > s or not positives[other]):
                    left[node] -= (
                        _entropy(positives[s] + positives[other], totals[s] + totals[other], xlogx)
                        - _entropy(positives[s], totals[s], xlogx)
                        - _entropy(positives[other], totals[other], xlogx)
                    )
        order[step] = _best(left, remaining)
        values[step + 1], remaining[order[step]] = left[order[step]], False
    values[-1] = 0
    return order, values


@compiled
def _shared(a: int, b: int, c: int, d: int, xlogx: np.ndarray) -> float:
    """A group's part of I(in; out | groups), from its 2 x 2 counts."""
    return (
        _entropy(a + b, a + b + c + d, xlogx)
        - _entropy(a, a + c, xlogx)
        - _entropy(b, b + d, xlogx)
    )


@compiled
def remove_by_coinformation(
    states: np.ndarray, cells: np.ndarray, xlogx: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """I(in; out | removed nodes) - I(in; out | all nodes).

    ``cells[state]`` counts its images by (in, out). The removed nodes cut the states into groups,
    each a run of ``rows``. A group in which in or out is constant adds nothing, now or later.
    """
    count, nodes = states.shape
    order, values = np.empty(nodes, np.int64), np.zeros(nodes + 1)
    remaining, rows, groups = np.ones(nodes, np.bool_), np.arange(count), [(0, count)]
    upper = np.empty((4, nodes), np.int64)
    for step in range(nodes):
        left, mixed = np.zeros(nodes), groups[:0]
        for start, stop in groups:
            a, b, c, d = cells[rows[start:stop]].sum(axis=0)
            if not (a + b and c + d and a + c and b + d):
                continue
            mixed.append((start, stop))
            values[step] += _shared(a, b, c, d, xlogx)
            upper[:] = 0
            for row in rows[start:stop]:
                for cell in range(4):
                    if cells[row, cell]:
                        for node in range(nodes):
                            upper[cell, node] += cells[row, cell] * states[row, node]
            for node in range(nodes):
                e, f, g, h = upper[0, node], upper[1, node], upper[2, node], upper[3, node]
                left[node] += _shared(e, f, g, h, xlogx) + _shared(
                    a - e, b - f, c - g, d - h, xlogx
                )
        order[step] = node = _best(left, remaining)
        remaining[node], groups = False, groups[:0]
        for start, stop in mixed:
            middle = start
            for i in range(start, stop):
                if states[rows[i], node]:
                    rows[i], rows[middle] = rows[middle], rows[i]
                    middle += 1
            groups += [(start, middle), (middle, stop)]
    values[-1] = left[order[-1]]
    return order, values - values[-1]
