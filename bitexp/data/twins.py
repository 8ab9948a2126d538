"""Pairing supplied adversarial images with their originals."""

from collections import defaultdict
from pathlib import Path

from bitexp.data.labelled import AnyPicture
from bitexp.data.layout import files_under
from bitexp.data.pictures import Picture, check_pictures, is_image
from bitexp.errors import InputError, listing
from bitexp.store import Store


def find_twins(folder: Path, originals: list[AnyPicture], store: Store) -> dict[str, Picture]:
    """Original's digest -> the image in the folder that has the same file stem."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()} of adversarial images")
    by_stem = defaultdict(list)
    for path in filter(is_image, files_under(folder.absolute())):
        by_stem[path.stem].append(path)
    paired: dict[Path, AnyPicture] = {}
    for original in originals:
        for twin in by_stem.get(Path(original.path).stem, []):
            others = [*by_stem[twin.stem][1:], *([paired[twin].path] if twin in paired else [])]
            if others:
                raise InputError(
                    f"images pair by file stem, but {twin.stem!r} is ambiguous: "
                    f"{listing([twin, original.path, *others])}"
                )
            paired[twin] = original
    if not paired:
        raise InputError(
            f"no image in {folder} has the file stem of an original, such as {originals[0].path}"
        )
    twins = check_pictures(list(paired), store)
    return {original.digest: twin for original, twin in zip(paired.values(), twins, strict=True)}
