"""Running a user's code with seeded generators, and leaving the process's own as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from bitexp.devices import gpus_of

# The generators belong to the process, and a Dask worker runs jobs in several threads.
_GENERATORS = threading.RLock()


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python's, NumPy's and torch's global generators, and that of a GPU."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    for gpu in gpus_of(device):
        torch.cuda.default_generators[gpu].manual_seed(seed)


@contextmanager
def own_randomness(seed: int = 0) -> Iterator[None]:
    """Random crops and splits come out the same each time, and use up none of the user's draws."""
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        seed_generators(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(torch_state)


@contextmanager
def sole_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """As ``own_randomness``, on a GPU too, and with other jobs of the process kept waiting."""
    with _GENERATORS, torch.random.fork_rng(gpus_of(device)), own_randomness():
        seed_generators(seed, device)
        yield
