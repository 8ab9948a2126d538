"""Data that brings its own split: Lightning data modules, and dictionaries of data sets."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitexp.errors import InputError, listing, one_line, redact

HUGGING_FACE_PREFIX = "hf:"
_TEST_NAMES = ("val", "valid", "validation", "test", "predict")


def split_data(data: Any) -> tuple[Any, Any]:
    """The training side and the test side. Data that has no split has ``None`` for the second.

    The test side is the validation data or, if there is none, the test data.
    """
    if isinstance(data, str) and data.startswith(HUGGING_FACE_PREFIX):
        data = _from_hugging_face(data.removeprefix(HUGGING_FACE_PREFIX))
    if hasattr(data, "train_dataloader"):
        data = _loaders(data)
    if not isinstance(data, Mapping):
        return data, None
    names = [name for name in ("train", *_TEST_NAMES) if name in data]
    if not names:
        raise InputError(
            f"the data's parts are {listing(data) or 'missing'}; it needs train or one of "
            f"{listing(_TEST_NAMES)}"
        )
    return data[names[0]], data[names[1]] if names[0] == "train" and names[1:] else None


def evaluation_data(data: Any) -> Any:
    """The test side of data that has one, and otherwise all of it."""
    training, test = split_data(data)
    return training if test is None else test


def _from_hugging_face(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError('Hugging Face data needs pip install ".[huggingface]"') from None
    folder = Path(name).expanduser()
    try:
        if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
            return datasets.load_from_disk(str(folder))
        return datasets.load_dataset(str(folder) if folder.is_dir() else name)
    except Exception as error:
        raise InputError(f"cannot load the data set {redact(name)} ({one_line(error)})") from error


def overrides(data: Any, hook: str) -> bool:
    """Whether the data has a method of this name other than Lightning's own."""
    return hasattr(data, hook) and not getattr(data, hook).__module__.endswith("core.hooks")


def _loaders(module: Any) -> dict[str, Any]:
    """A data module's loaders. One that is set up is not set up again, which could split anew."""
    loaders, spare = {}, None
    for side in ("train", "val", "test", "predict"):
        # Lightning's own methods only raise.
        if not overrides(module, f"{side}_dataloader"):
            continue
        try:
            loader = _loader(spare or module, side)
        except (AttributeError, TypeError, LookupError, AssertionError):
            spare = spare or copy.copy(module)
            loader = _after_setting_up(spare, side)
        if loader is not None:
            loaders[side] = loader
            if side != "train":
                break
    return loaders


def _loader(module: Any, side: str) -> Any:
    loader = getattr(module, f"{side}_dataloader")()
    if loader is None or (isinstance(loader, list) and not loader):
        return None
    if getattr(loader := single_loader(loader), "dataset", loader) is None:
        raise AttributeError(f"its {side} data is None")
    return loader


def _after_setting_up(module: Any, side: str) -> Any:
    try:
        module.prepare_data()
        module.setup("fit" if side in ("train", "val") else side)
        return _loader(module, side)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the data module cannot be set up: {one_line(error)}") from error


def single_loader(loaders: Any) -> Any:
    """The one loader of what Lightning allows to be a list or a dictionary of them."""
    if not isinstance(loaders, list | tuple | Mapping):
        return loaders
    found = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
    if len(found) != 1:
        raise InputError(f"the data has {len(found)} loaders for one side; pass the one to use")
    return found[0]
