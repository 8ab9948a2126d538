"""The list that gives the classes of a flat folder of images."""

import csv
import re
from collections import Counter
from pathlib import Path

from bitexp.data.class_names import group_spellings
from bitexp.data.imagenet import WNID, tidy_name
from bitexp.data.listed_paths import lines_of_images, stem_of
from bitexp.data.pictures import is_image
from bitexp.errors import InputError, listing

_LARGEST_LIST = 200_000_000
_CLASS_HEADERS = ("label", "class", "category", "wnid", "synset", "target", "predictionstring")
Rows = list[list[str]]


def read_labels(path: Path, images: list[Path]) -> dict[Path, str]:
    """Each image's class, from a table of files and classes, or from one wnid for each file.

    Lines that name no image, such as a header, are passed over.
    """
    lines = _lines(path)
    if all(re.fullmatch(r"\w*", line.strip()) for line in lines):
        return _in_order(path, " ".join(lines).split(), images)
    stems = {stem_of(image.name) for image in images}
    rows, files = _table(lines, stems)
    named = {n: row for n, row in enumerate(rows, 1) if stem_of(_cell(row, files)) in stems}
    column = _class_column(path, rows, named, files)
    written = {number: row[files] for number, row in named.items()}
    labels: dict[Path, str] = {}
    image_of_line: dict[int, Path] = {}
    for image, numbers in lines_of_images(written, images).items():
        for number in sorted(numbers):
            where = f"{path}, line {number}: {written[number]}"
            other = image_of_line.setdefault(number, image)
            if other.parent != image.parent:
                raise InputError(f"{where} could be {other} or {image}; write its folder too")
            label = _class_name(_cell(named[number], column))
            if len(group_spellings([labels.setdefault(image, label), label])) > 1:
                raise InputError(f"{where} has two different classes")
    if missing := [image for image in images if not labels.get(image)]:
        folder = missing[0].parent
        names = listing(image.name for image in missing if image.parent == folder)
        raise InputError(f"{path} has no line of the form 'file class' for {names} in {folder}")
    if set(labels.values()) == set(map(str, range(1, 1001))):
        raise InputError(
            f"{path} counts classes from 1, as ILSVRC ids do; give wnids or indices from 0"
        )
    return {image: labels[image] for image in images}


def _lines(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"there is no label list {path.absolute()}")
    if path.stat().st_size > _LARGEST_LIST:
        raise InputError(f"{path} is larger than a label list may be ({_LARGEST_LIST:,} bytes)")
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _in_order(path: Path, wnids: list[str], images: list[Path]) -> dict[Path, str]:
    if len({image.parent for image in images}) > 1:
        raise InputError(f"{path} names no files, so it cannot label two folders")
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), image.name) for image in images]
    if len(wnids) != len(images) or not all(map(WNID.fullmatch, wnids)) or padded != sorted(padded):
        raise InputError(
            f"{path} names no files; write lines of 'file class'. Without names it needs one wnid "
            f"for each of the {len(images):,} images (bare numbers could be indices or ILSVRC "
            "ids), and file names that sort the same as text and as numbers"
        )
    return dict(zip(images, wnids, strict=True))


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    elif named := re.fullmatch(r"(.+?\.\w{3,4}\"?)\s+(.+)", line):
        # Both may hold spaces, so the name ends at its extension.
        cells = list(named.groups())
    else:
        cells = line.split(maxsplit=1)
    return [cell.strip().strip('"') for cell in cells]


def _table(lines: list[str], stems: set[str]) -> tuple[Rows, int]:
    """The rows and the column of files, under the separator with which most files are found."""
    best: tuple[int, Rows, int] = (0, [], 0)
    for separator in "\t;, ":
        rows = [_split(line, separator) if separator in line else [] for line in lines]
        found: Counter[int] = Counter()
        for row in rows:
            for column, cell in enumerate(row):
                # An extension outweighs a bare match, which a row number could be.
                found[column] += (stem_of(cell) in stems) * (1 + is_image(Path(cell)))
        for column, score in found.items():
            best = (score, rows, column) if score > best[0] else best
    return best[1:]


def _class_column(path: Path, rows: Rows, named: dict[int, list[str]], files: int) -> int:
    used = {column for row in named.values() for column, cell in enumerate(row) if cell} - {files}
    if len(used) > 1:
        header = next((row for row in reversed(rows[: min(named) - 1]) if len(row) > files), [])
        headed = {column for column in used if _cell(header, column).lower() in _CLASS_HEADERS}
        # Tiny ImageNet's list has no header, and a bounding box after the wnid.
        used = headed or {
            column
            for column in used
            if all(WNID.fullmatch(_cell(row, column)) for row in named.values())
        }
        if len(used) != 1:
            raise InputError(
                f"{path} has more than two columns, so a header must call just one 'label'"
            )
    return min(used, default=files + 1)


def _class_name(text: str) -> str:
    if WNID.match(text):
        # Kaggle's solution file follows the wnid with a bounding box.
        return text.split()[0]
    return re.sub(r"^(\d+)\.0+$", r"\1", tidy_name(text))
