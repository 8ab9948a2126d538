"""Runs serial, GIL-free kernels on as many threads as torch uses.

numba's own ``parallel=True`` would reset torch's thread count.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="bitexp")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """``map`` on the shared pool. The function must not itself call ``parallel_map``."""
    work, threads = list(items), torch.get_num_threads()
    if len(work) < 2 or threads < 2:
        return [function(item) for item in work]
    return list(_pool(threads).map(function, work))


_native_pools = cache(ThreadpoolController)


def one_blas_thread() -> Any:
    """A context for many small products, where BLAS's threads would only fight over the cores."""
    return _native_pools().limit(limits=1, user_api="blas")


def spans(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most ``size`` that cover ``range(length)``."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def prefetched(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """``map`` that computes the next result while the caller uses the current one."""
    with ThreadPoolExecutor(1) as pool:
        current = None
        for item in items:
            following = pool.submit(function, item)
            if current is not None:
                yield current.result()
            current = following
        if current is not None:
            yield current.result()
