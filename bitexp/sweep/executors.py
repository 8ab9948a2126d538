"""Running jobs in this process or on a Dask cluster. Results travel through the store."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from bitexp.devices import WORKER_SEAT
from bitexp.errors import InputError, one_line, redact
from bitexp.experiments.base import Job, Progress
from bitexp.store import Store

# Runs jobs and yields each one's error, or None, as it ends. Progress counts the units of them all.
Runner = Callable[[Sequence[Job], Progress], Iterator[BaseException | None]]

_CONNECT_SECONDS, _WORKER_SECONDS = 10, 120


@contextmanager
def open_runner(store: Store, scheduler: str | None, threads: int | None) -> Iterator[Runner]:
    """Runs jobs here or, given a scheduler, on Dask. The thread count is put back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        if scheduler is None:
            yield partial(_run_here, store)
        else:
            with _dask_executor(scheduler, store) as executor:
                yield partial(_run_on, executor, store)
    finally:
        torch.set_num_threads(before)


def _run_here(
    store: Store, jobs: Sequence[Job], progress: Progress
) -> Iterator[BaseException | None]:
    done = 0
    for job in jobs:
        failure = None
        try:
            job.run(store, lambda units, before=done: progress(before + units))  # type: ignore[misc]
        except Exception as error:
            failure = error
        done += job.units
        progress(done)
        yield failure


def _run_remotely(job: Job, store: Store) -> None:
    if torch.cuda.device_count() > 1:
        WORKER_SEAT.take()
    job.run(store, lambda _: None)


def _run_on(
    executor: Executor, store: Store, jobs: Sequence[Job], progress: Progress
) -> Iterator[BaseException | None]:
    futures, done = {executor.submit(_run_remotely, job, store): job for job in jobs}, 0
    for future in as_completed(futures):
        done += futures[future].units
        progress(done)
        yield (
            ConnectionError("the Dask scheduler went away")
            if future.cancelled()
            else future.exception()
        )


@contextmanager
def _dask_executor(address: str, store: Store) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs Dask: pip install ".[cluster]"') from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach the Dask scheduler {redact(address)}: {one_line(error)}"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            raise InputError(
                f"the Dask scheduler has no worker after {_WORKER_SECONDS} s"
            ) from None
        store.entries.mkdir(parents=True, exist_ok=True)
        marker = store.entries / f"{uuid.uuid4().hex}.partial"
        marker.touch()
        try:
            sees = client.run(Path.exists, marker)
        finally:
            marker.unlink()
        if blind := [worker for worker, found in sees.items() if not found]:
            raise InputError(
                f"the worker {blind[0]} cannot see {store.root}; give a shared --cache DIR"
            )
        yield client.get_executor(pure=False)
