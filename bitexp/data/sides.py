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


def _loaders(module: Any) -> dict[str, Any]:
    """A data module's loaders. One that is set up is not set up again, which could split anew."""
    try:
        return _defined_loaders(module)
    except (AttributeError, TypeError, LookupError, AssertionError):
        module = copy.copy(module)
    try:
        module.prepare_data()
        for stage in dict.fromkeys(map(_stage_of, _defined_sides(module))):
            module.setup(stage)
        return _defined_loaders(module)
    except Exception as error:
        raise InputError(f"the data module cannot be set up: {one_line(error)}") from error


def _stage_of(side: str) -> str:
    return "fit" if side in ("train", "val") else side


def _defined_sides(module: Any) -> list[str]:
    """Training and the first other side that the module gives a loader for."""
    sides = [
        side
        for side in ("train", "val", "test", "predict")
        # Lightning's own methods only raise.
        if not getattr(module, f"{side}_dataloader").__module__.endswith("core.hooks")
    ]
    return sides[: 2 if "train" in sides else 1]


def _defined_loaders(module: Any) -> dict[str, Any]:
    loaders = {}
    for side in _defined_sides(module):
        loader = single_loader(getattr(module, f"{side}_dataloader")())
        if getattr(loader, "dataset", loader) is None:
            raise AttributeError(f"its {side} data is None")
        loaders[side] = loader
    return loaders


def single_loader(loaders: Any) -> Any:
    """The one loader of what Lightning allows to be a list or a dictionary of them."""
    if not isinstance(loaders, list | tuple | Mapping):
        return loaders
    found = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
    if len(found) != 1:
        raise InputError(f"the data has {len(found)} loaders for one side; pass the one to use")
    return found[0]
