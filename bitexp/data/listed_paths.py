"""Which lines of a label list mean which image file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from bitexp.data.layout import TEST_FOLDERS
from bitexp.data.pictures import is_image


def stem_of(written: str) -> str:
    """A file's name without its folders, its letter case or an image's extension."""
    file = _as_path(written.casefold())
    return file.stem if is_image(file) else file.name


def lines_of_images(written: Mapping[int, str], images: Sequence[Path]) -> dict[Path, list[int]]:
    """The numbers of the lines that name each image, given the path on each line.

    Letter case and the extension may differ, unless they tell two files of a folder apart.
    """
    paths = {number: _as_path(text) for number, text in written.items()}
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    found: dict[Path, list[int]] = {}
    for folder, files in by_folder.items():
        meant = _folders_meaning(folder, {path.parent for path in paths.values()})
        names = {_as_path(file.name).name: file for file in files}
        exact, by_stem = defaultdict(list), defaultdict(list)
        for number, path in paths.items():
            if path.parent in meant and path.name in names:
                exact[names[path.name]].append(number)
            elif path.parent in meant:
                by_stem[stem_of(path.name)].append(number)
        found |= {file: exact[file] + by_stem[stem_of(file.name)] for file in files}
    return found


def _as_path(written: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", written).replace("\\", "/"))


def _folders_meaning(folder: Path, written: set[PurePosixPath]) -> set[PurePosixPath]:
    """Those of the written folders that can be this one.

    Data gets moved and renamed after its list is written, so a folder that differs from the real
    one will do, unless the list has a closer one or it plainly is another.
    """
    real = Path(os.path.normpath(folder.absolute()))
    exact, partial = set(), {}
    for candidate in written:
        parts = [part for part in candidate.parts if part not in ("/", "..")]
        shared, place = 0, real
        while parts and stem_of(parts[-1]) == stem_of(place.name):
            parts, shared, place = parts[:-1], shared + 1, place.parent
        if not parts:
            exact.add(candidate)
        if not parts or not _is_another(parts[-1], place):
            partial[candidate] = shared
    closest = max(partial.values(), default=0)
    return exact | {candidate for candidate, shared in partial.items() if shared == closest}


def _is_another(name: str, folder: Path) -> bool:
    """Whether the name is that of the folder's neighbour, or of the other side of a split."""
    names = {name.lower(), folder.name.lower()}
    if "train" in names and names.intersection(TEST_FOLDERS):
        return True
    neighbour = folder.parent / name
    return os.path.isdir(neighbour) and not neighbour.samefile(folder)  # noqa: PTH112
