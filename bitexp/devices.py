"""Choosing where work runs, and how much room there is."""

import platform
import re
import threading
import warnings
from contextlib import suppress
from functools import cache
from itertools import count

import psutil
import torch
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bitexp.errors import InputError, one_line


class _Seat:
    """This process's number among the workers of its machine: the first whose lock was free.

    A lock dies with its process, so a worker that replaces another takes its number and its GPU.
    """

    def __init__(self) -> None:
        self.number, self._taking = 0, threading.Lock()
        self._held: FileLock | None = None

    def take(self) -> None:
        """Makes this process a worker, if it is not one yet."""
        with self._taking:
            for number in count() if self._held is None else ():
                file = user_cache_path("bitexp") / "workers" / f"{platform.node()}-{number}.lock"
                file.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(file, blocking=False, thread_local=False)
                with suppress(Timeout):
                    lock.acquire()
                    self.number, self._held = number, lock
                    return


WORKER_SEAT = _Seat()


@cache
def _fault_of(index: int) -> str | None:
    """Why a GPU that torch counts cannot compute, as under an old driver or a build without it."""
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except (RuntimeError, AssertionError) as error:
        return one_line(error)
    return None


def choose_device(wanted: str) -> str:
    """The device that ``auto``, ``cpu``, ``cuda`` or ``cuda:N`` means on this machine.

    Unless a GPU is named, the machine's workers take its GPUs in turn.
    """
    if wanted == "cpu":
        return wanted
    gpus = torch.cuda.device_count()
    if wanted == "auto" and not gpus:
        return "cpu"
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", wanted)
    if not (match and int(match[1] or 0) < gpus):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(gpus))])
        raise InputError(f"there is no device {wanted!r} here; choices: {choices}")
    index = int(match[1] or WORKER_SEAT.number % gpus)
    if not (fault := _fault_of(index)):
        return f"cuda:{index}"
    if wanted != "auto":
        raise InputError(f"the GPU cuda:{index} does not work: {fault}")
    warnings.warn(f"the GPU cuda:{index} does not work, so the CPU is used: {fault}", stacklevel=1)
    return "cpu"


def gpus_of(device: torch.device | None) -> list[int]:
    """The number of a device that is a GPU, as the list that torch's functions take."""
    if device is None or device.type != "cuda":
        return []
    return [torch.cuda.current_device() if device.index is None else device.index]


def free_memory(device: torch.device) -> int:
    """The bytes that tensors on a device could still take."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. For the CPU, torch raises a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)
