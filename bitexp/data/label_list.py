"""The list that gives the classes of a flat folder of images."""

import csv
import re
from pathlib import Path

from bitexp.data.imagenet import WNID, synsets
from bitexp.errors import InputError, listing

_LARGEST_LIST = 200_000_000


def read_labels(path: Path, images: list[Path]) -> dict[Path, str]:
    """Each image's class, from lines of ``file class``, or of one wnid for each file in order.

    Files match by stem. Lines that name no image, such as a header, are passed over. A whole number
    is an ImageNet class index.
    """
    rows = _rows(path)
    if rows and all(len(cells) == 1 for _, cells in rows):
        if len(rows) != len(images) or not all(WNID.fullmatch(cells[0]) for _, cells in rows):
            raise InputError(
                f"{path} names no files, so it must hold one wnid for each of the {len(images):,} "
                "images (bare numbers could be class indices or ILSVRC ids); or write 'file class'"
            )
        return {image: cells[0] for image, (_, cells) in zip(images, rows, strict=True)}
    stems, labels = {image.stem.casefold() for image in images}, dict[str, str]()
    for line, (name, *rest) in rows:
        file = Path(name.replace("\\", "/").casefold())
        stem = file.name if file.name in stems else file.stem
        if stem in stems and rest:
            label = _class_name(rest[0], f"{path}, line {line}")
            if labels.setdefault(stem, label) != label:
                raise InputError(f"{path}, line {line}: {name} has two different classes")
    if missing := [image.name for image in images if image.stem.casefold() not in labels]:
        raise InputError(f"{path} has no line of the form 'file class' for {listing(missing)}")
    return {image: labels[image.stem.casefold()] for image in images}


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    if not path.is_file():
        raise InputError(f"there is no label list {path.absolute()}")
    if path.stat().st_size > _LARGEST_LIST:
        raise InputError(f"{path} is larger than a label list may be ({_LARGEST_LIST:,} bytes)")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        rows = [(number, _cells(line.strip())) for number, line in enumerate(lines, 1)]
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return [(number, cells) for number, cells in rows if cells]


def _cells(line: str) -> list[str]:
    separator = re.search(r"[\t,;]", re.sub(r'"[^"]*"', "", line))
    if separator:
        cells = next(csv.reader([line], delimiter=separator[0], skipinitialspace=True))
    else:
        # The name ends at its extension, if it has one; otherwise at the first space.
        named = re.fullmatch(r"(.+?\.\w{3,4}\"?)\s+(.+)", line)
        cells = [cell.strip('"') for cell in (named.groups() if named else line.split(maxsplit=1))]
    return [cell.strip() for cell in cells if cell.strip()]


def _class_name(text: str, where: str) -> str:
    if WNID.match(text):
        # Kaggle's solution file follows the wnid with a bounding box.
        return text.split()[0]
    if not re.fullmatch(r"-?\d+(\.0+)?", text):
        return text
    if not 0 <= float(text) < len(synsets()):
        raise InputError(f"{where}: {text} is not an ImageNet class index, which is 0 to 999")
    return list(synsets())[int(float(text))]
