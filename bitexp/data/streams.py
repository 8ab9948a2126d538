"""Arrays, data sets and loaders as one stream of batches, of which none is kept."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import data as torch_data

from bitexp.data.items import LABEL_KEYS, as_image, as_labels, as_values, unpack
from bitexp.errors import InputError, one_line

_ITEMS_AT_ONCE = 16
_OVER_EVERY_ROW = (
    torch_data.RandomSampler,
    *(torch_data.WeightedRandomSampler, torch_data.DistributedSampler),
)


class Batch(NamedTuple):
    """Images as one tensor, or as a list if they are pictures or may differ in size."""

    images: Tensor | list
    labels: list | None = None
    names: list | None = None


@dataclass(frozen=True)
class Stream:
    """``class_names`` and ``files`` are what the data set says of its labels and its images."""

    batches: Iterator[Batch]
    class_names: list[str] | None = None
    files: list[str] | None = None
    in_memory: bool = False


def open_stream(data: Any, labels: Any = None, *, needs_order: bool = False) -> Stream:
    """The data's images in order. ``labels``, if given, replace any of its own.

    With those, or if it ``needs_order``, a loader that shuffles and cannot be rebuilt is refused.
    """
    has_items = hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    if isinstance(data, str | bytes) or not has_items:
        raise InputError(
            f"the data is a {type(data).__name__}; give an array, a tensor, a Dataset, a "
            "DataLoader, a LightningDataModule or a Hugging Face data set"
        )
    if getattr(data, "ndim", 0) == 2 and list(map(str, getattr(data, "dtypes", ()))) == ["object"]:
        # A table with one column of images, as MLflow makes of a Hugging Face data set.
        data = data.iloc[:, 0].tolist()
    if hasattr(data, "__array__") and not isinstance(data, torch_data.Dataset):
        values = as_values(data)
        if values.ndim < 2:
            raise InputError(f"expected a row for each image, got shape {tuple(values.shape)}")
        return Stream(_labelled(iter([Batch(values)]), labels, len(values)), in_memory=True)
    dataset, rows = data, None
    if isinstance(data, torch_data.DataLoader):
        dataset, rows = data.dataset, _rows_of(data)
        if rows is None and _shuffles(data) and (needs_order or labels is not None):
            raise InputError(
                f"this {type(data).__name__} shuffles, so its rows would match no labels; turn "
                "that off, or give its data set"
            )
        batches = _loader_batches(data, rows)
    else:
        batches = _item_batches(data)
    is_in_order = rows is not None or dataset is data
    files = _files_of(dataset, rows) if is_in_order else None
    return Stream(_labelled(_explained(batches), labels, None), _class_names(dataset), files)


def _rows_of(loader: torch_data.DataLoader) -> list[int] | None:
    """The rows of its data set that a plain loader gives, each once, and not shuffled."""
    is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
    if type(loader) is not torch_data.DataLoader or is_iterable or loader.batch_sampler is None:
        return None
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, list | tuple | range):
        return list(sampler)
    if isinstance(sampler, _OVER_EVERY_ROW):
        return list(range(len(loader.dataset)))  # type: ignore[arg-type]
    rows = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return sorted(set(map(int, rows)))


def _shuffles(loader: torch_data.DataLoader) -> bool:
    return isinstance(loader.sampler, (*_OVER_EVERY_ROW, torch_data.SubsetRandomSampler))


def _loader_batches(loader: torch_data.DataLoader, rows: list[int] | None) -> Iterator[Batch]:
    if rows is not None:
        # A loader of our own leaves the user's generator and workers as they are.
        loader = torch_data.DataLoader(
            loader.dataset,
            loader.batch_size or _ITEMS_AT_ONCE,
            sampler=rows,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
    if loader.batch_sampler is None:
        yield from _item_batches(iter(loader))
        return
    for each in loader:
        yield _collated(each)


def _collated(batch: Any) -> Batch:
    images, labels, names = unpack(batch)
    is_list = isinstance(images, list | tuple)
    return Batch(
        list(map(as_image, images)) if is_list else as_values(images),
        None if labels is None else as_labels(labels),
        None if names is None else list(names),
    )


def _item_batches(dataset: Any) -> Iterator[Batch]:
    by_index = not hasattr(dataset, "__iter__") and hasattr(dataset, "__len__")
    items = (dataset[row] for row in range(len(dataset))) if by_index else iter(dataset)
    for first in items:
        # An image has at most three axes, so this is a stream of batches.
        if getattr(unpack(first).image, "ndim", 0) == 4:
            yield _collated(first)
            continue
        some = [unpack(item) for item in (first, *islice(items, _ITEMS_AT_ONCE - 1))]
        images = [as_image(item.image) for item in some]
        names = [
            item.name or getattr(image, "filename", "")
            for item, image in zip(some, images, strict=True)
        ]
        labels = None if some[0].label is None else as_labels([item.label for item in some])
        yield Batch(images, labels, names if all(names) else None)


@contextmanager
def plain_data_errors() -> Iterator[None]:
    """Whatever the user's data code raises becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"reading the data failed: {one_line(error)}") from error


def _explained(batches: Iterator[Batch]) -> Iterator[Batch]:
    with plain_data_errors():
        yield from batches


def _labelled(batches: Iterator[Batch], labels: Any, count: int | None) -> Iterator[Batch]:
    given, seen = None if labels is None else as_labels(labels), 0

    def check(images: int) -> None:
        if given is not None and len(given) != images:
            raise InputError(f"expected one label for each of {images} images, got {len(given)}")

    if count is not None:
        check(count)
    for batch in batches:
        start, seen = seen, seen + len(batch.images)
        if given is not None:
            batch = batch._replace(labels=given[start:seen])
        if batch.labels is not None and len(batch.labels) != len(batch.images):
            raise InputError("expected one label for each image, but there are more images")
        if seen > start:
            yield batch
    check(seen)
    if not seen:
        raise InputError("there are no images")


def _class_names(dataset: Any) -> list[str] | None:
    if isinstance(dataset, torch_data.Subset):
        return _class_names(dataset.dataset)
    features = getattr(dataset, "features", None)
    if isinstance(features, dict):
        label = next((features[key] for key in LABEL_KEYS if key in features), None)
        return getattr(label, "names", None)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    # torchvision's ImageNet sets list each class's synonyms, and two classes can share one.
    shown = getattr(dataset, "wnids", None) or [str(name) for name in names]
    return shown if len(set(shown)) == len(shown) else None


def _files_of(dataset: Any, rows: Iterable[int] | None) -> list[str] | None:
    """The files behind a data set that lists them as torchvision's ``ImageFolder`` does."""
    if isinstance(dataset, torch_data.Subset):
        chosen = dataset.indices if rows is None else [dataset.indices[row] for row in rows]
        return _files_of(dataset.dataset, chosen)
    samples = getattr(dataset, "samples", None)
    if not (isinstance(samples, list) and samples and isinstance(samples[0], tuple)):
        return None
    if not isinstance(samples[0][0], str) or len(samples) != len(dataset):
        return None
    return [samples[row][0] for row in (range(len(samples)) if rows is None else rows)]
