"""Prints the LLVM IR of the kernel's pixel dropout, behind an entry that takes plain pointers.

Run it with NUMBA_CPU_NAME=generic, so that the kernel takes the form it has off x86.
"""

import sys

from numba import carray, cfunc, types

from bitexp.models.stack import kernel

words, places = types.CPointer(types.uint32), types.CPointer(types.int64)
floats, number = types.CPointer(types.float32), types.int64


@cfunc(types.void(words, places, places, words, words, floats, places, number, number))
def drop_pixels(entries, starts, order, keys, rows, values, bounds, images, threshold):
    """The kernel checks no index, so only the lengths that it reads have to be true."""
    indices, edges = carray(order, images), carray(bounds, 2 * images)
    sparse = carray(entries, 1), carray(starts, images + 1)
    data = kernel.SparseImages(sparse[0], *sparse, indices, 784, 10)
    out = kernel._Entries(carray(rows, 1), carray(values, 1), edges[:images], edges[images:])
    kernel._drop_pixels(data, indices, carray(keys, images), threshold, 255.0, out)


if __name__ == "__main__":
    sys.stdout.write(f"{drop_pixels.native_name}\n{drop_pixels.inspect_llvm()}")
