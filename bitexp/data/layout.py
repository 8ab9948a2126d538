"""Where a folder keeps its sides, its classes and its images."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bitexp.data.pictures import is_image
from bitexp.errors import InputError, listing

TEST_FOLDERS = ("val", "valid", "validation", "test")
# The second is where our own figures go when a sweep is run from inside its data folder.
_NOT_DATA = ("__MACOSX", "mlruns")
_TINY_IMAGENET_LIST = "val_annotations.txt"


@dataclass(frozen=True)
class Side:
    """What one side of the split holds: class folders, or else images and perhaps their list."""

    class_folders: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    label_list: Path | None = None
    passed_over: list[Path] = field(default_factory=list)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every visible file at any depth. Links are followed, but not round a loop."""
    real, files = folder.resolve(), []
    for entry in [] if real in above else _visible(folder):
        path = Path(entry.path)
        files += files_under(path, above | {real}) if entry.is_dir() else [path]
    return files


def side_folders(root: Path) -> tuple[list[Path], list[Path]]:
    """The training and test folders, or the only one, and the folders that are neither."""
    folders = {entry.name.lower(): Path(entry.path) for entry in _visible(root) if entry.is_dir()}
    train = folders.get("train")
    test = next((folders[name] for name in TEST_FOLDERS if name in folders), None)
    if train and test:
        return [train, test], [folder for folder in folders.values() if folder not in (train, test)]
    if len(folders) == 1 and (train or test):
        return list(folders.values()), []
    # A class may be called train too, but then it holds images and not class folders.
    if any(entry.is_dir() for side in (train, test) if side for entry in _visible(side)):
        raise InputError(
            f"{root} has {listing(folders)}; a split needs train and one of "
            f"{listing(TEST_FOLDERS)}, or give one of these folders as the data"
        )
    return [root], []


def read_side(folder: Path, label_list: Path | None) -> Side:
    """Looks at a side's folder, but not into its class folders."""
    entries = _visible(folder)
    folders = [Path(entry.path) for entry in entries if entry.is_dir()]
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    images = list(filter(is_image, files))
    if broken := [file for file in files if not (is_image(file) or file.exists())]:
        raise InputError(f"these links lead nowhere: {listing(broken)}")
    if label_list is None and folder / _TINY_IMAGENET_LIST in files:
        label_list = folder / _TINY_IMAGENET_LIST
    if label_list and not images and [each.name.lower() for each in folders] == ["images"]:
        return read_side(folders[0], label_list)
    if len(folders) >= max(len(images), 1):
        return Side(class_folders=folders, passed_over=images)
    if not images:
        raise InputError(f"{folder} holds no images and no class folders")
    if folders and label_list is None:
        names = listing(each.name for each in folders)
        raise InputError(f"{folder} mixes images with folders ({names}); keep one kind")
    return Side(images=images, label_list=label_list, passed_over=folders)


def _visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        found = [e for e in entries if not e.name.startswith(".") and e.name not in _NOT_DATA]
    return sorted(found, key=lambda entry: entry.name)


def image_files(paths: Iterable[Path]) -> list[Path]:
    """The files among the paths, and the images in those that are folders."""
    found: list[Path] = []
    for path in paths:
        found += filter(is_image, files_under(path)) if path.is_dir() else [path]
    return found
