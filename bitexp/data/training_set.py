"""The images on which a user's module is trained and measured.

Training reads the user's own data set each time, so its augmentation stays random.
"""

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from bitexp.data.items import as_labels, as_positions, as_values, unpack
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import Scaling
from bitexp.data.sides import overrides, split_data
from bitexp.data.splits import hold_out
from bitexp.data.streams import plain_data_errors
from bitexp.errors import InputError
from bitexp.store import digest

_BATCH_SIZE = 128
_KEPT_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
# H_c takes 100 images a class, and these are enough to rank the units for smearing.
_MEASURED_A_CLASS = 200


class WholeBatches(torch_data.TensorDataset):
    """Tensors that are indexed a batch at a time. With a ``scaling``, the first are grey levels."""

    def __init__(self, *tensors: Tensor, scaling: Scaling | None = None) -> None:
        super().__init__(*tensors)
        self.scaling = scaling

    def __getitems__(self, rows: list[int]) -> list[Tensor]:
        index = torch.from_numpy(np.array(rows))
        images, *rest = (tensor.index_select(0, index.to(tensor.device)) for tensor in self.tensors)
        return [self.scaling.to_inputs(images) if self.scaling else images, *rest]


@dataclass(frozen=True)
class Rows:
    """Some rows of a data set with their labels, and the options of a loader for them."""

    dataset: Any
    options: Mapping[str, Any]
    rows: np.ndarray
    labels: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        """A part of them, by a mask or by positions."""
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def in_order(self) -> torch_data.DataLoader:
        """A loader that gives each row once."""
        return self._loader(batch_size=_BATCH_SIZE, drop_last=False)

    def shuffled(self, batch_size: int | None, workers: int | None) -> torch_data.DataLoader:
        """A loader for training, whose order follows torch's global generator."""
        given = {"batch_size": batch_size, "num_workers": workers}
        return self._loader(shuffle=True, **{k: v for k, v in given.items() if v is not None})

    def _loader(self, **changes: Any) -> torch_data.DataLoader:
        options = {"batch_size": _BATCH_SIZE, **self.options, **changes}
        return torch_data.DataLoader(torch_data.Subset(self.dataset, self.rows.tolist()), **options)


@dataclass(frozen=True)
class TrainingSet:
    """Two sides, and a digest of one seeded pass over both."""

    train: Rows
    test: Rows
    digest: str

    @classmethod
    def read(cls, data: Any, scaling: Scaling, seed: int) -> "TrainingSet":
        """From a pair of sides, or from data that has its own split or else gets a seeded one."""
        if any(overrides(data, hook) for hook in _BATCH_HOOKS):
            raise InputError(
                "the data module changes batches in a transfer hook, which the measures would not "
                "see; move that into the data set's transform, or the module's forward"
            )
        hasher = hashlib.sha256()
        with own_randomness(seed):
            is_pair = isinstance(data, tuple) and len(data) == 2 and not _is_array_pair(data)
            sides = data if is_pair else split_data(data)
            train, *test = (_read(side, scaling, hasher) for side in sides if side is not None)
        whole = cls(train, test[0] if test else train, hasher.hexdigest()[:32])
        return whole if test else whole.held_out(seed, "test")

    def held_out(self, seed: int, purpose: str) -> "TrainingSet":
        """The training side alone, with a fifth of it standing in for the test side."""
        train = self.train
        held = hold_out(train.labels.tolist(), range(len(train.rows)), seed, purpose)
        if held.all() or not held.any():
            raise InputError(f"there are too few training images to hold some out for {purpose}")
        return TrainingSet(
            train.where(~held), train.where(held), digest(self.digest, purpose, seed)
        )

    def for_measures(self, seed: int) -> dict[str, torch_data.DataLoader]:
        """The test side, and as much of the training side as the measures need."""
        labels = self.train.labels
        order = np.random.default_rng(seed).permutation(len(labels))
        some = [order[labels[order] == label][:_MEASURED_A_CLASS] for label in np.unique(labels)]
        sample = self.train.where(np.sort(np.concatenate(some)))
        return {"train": sample.in_order(), "test": self.test.in_order()}


def _is_array_pair(data: Any) -> bool:
    """Whether this is ``(images, labels)``, and not two sides or two items."""
    return isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "ndim")


def _opened(side: Any, scaling: Scaling) -> Rows:
    """The rows that the data would give, as yet without their labels."""
    dataset, options, rows = side, dict[str, Any](), None
    if _is_array_pair(side):
        images, labels = as_values(side[0]), torch.tensor(as_positions(as_labels(side[1])))
        if len(images) != len(labels):
            raise InputError(f"there are {len(images)} images and {len(labels)} labels")
        are_floats = images.is_floating_point()
        inputs = images.float() if are_floats else images
        dataset = WholeBatches(inputs, labels, scaling=None if are_floats else scaling)
    elif isinstance(side, torch_data.DataLoader):
        dataset, rows = side.dataset, _trainable_rows(side)
        options = {
            name: getattr(side, name) for name in (*_KEPT_OPTIONS, "batch_size", "drop_last")
        }
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, torch_data.IterableDataset | str) or not is_indexed:
        raise InputError(
            f"cannot train on a {type(dataset).__name__}; give a Dataset with a length, a "
            "DataLoader of one, a LightningDataModule, or a pair of arrays (images, labels)"
        )
    is_stacked = options.get("collate_fn") in (None, torch_data.default_collate)
    if type(dataset) is torch_data.TensorDataset and is_stacked:
        dataset = WholeBatches(*dataset.tensors)
    if isinstance(dataset, WholeBatches):
        options["collate_fn"] = list
    chosen = np.arange(len(dataset)) if rows is None else np.array(rows, int)
    return Rows(dataset, options, chosen, np.empty(0))


def _trainable_rows(loader: torch_data.DataLoader) -> Sequence[int] | None:
    """Each replicate needs a loader of its own, which only the plain ones allow."""
    sampler = loader.sampler
    if type(loader) is torch_data.DataLoader and loader.batch_size:
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return sampler.indices
        is_plain = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
        if is_plain and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
            return None
    raise InputError(
        f"bitexp shuffles the images itself, so it cannot follow this {type(loader).__name__} "
        f"with its {type(sampler).__name__}; give its data set"
    )


def _read(side: Any, scaling: Scaling, hasher: Any) -> Rows:
    """Checks a side, and adds all that its batches hold to the digest."""
    opened, labels = _opened(side, scaling), []
    if not len(opened.rows):
        raise InputError("a side of the data has no images")
    hasher.update(f"{len(opened.rows)} {opened.options.get('batch_size')}".encode())
    hasher.update(str(opened.options.get("drop_last")).encode())
    with plain_data_errors():
        for batch in opened.in_order():
            images, own, _ = unpack(batch)
            if not (isinstance(images, Tensor) and images.is_floating_point()) or own is None:
                raise InputError(
                    "the data must give pairs of an image, as the floats that the module's "
                    "forward takes, and its label"
                )
            labels += as_labels(own)
            for part in batch.values() if isinstance(batch, Mapping) else batch:
                hasher.update(_content(part))
    return replace(opened, labels=as_positions(labels))


def _content(part: Any) -> Any:
    if not isinstance(part, Tensor):
        return pickle.dumps(part)
    values = part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.sha256(values.data).digest() + f"{part.shape} {part.dtype}".encode()
