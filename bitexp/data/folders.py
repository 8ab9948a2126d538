"""Folders of photographs: their classes, and their training and test sides."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitexp.data.label_list import read_labels
from bitexp.data.pictures import Picture, check_pictures
from bitexp.data.splits import hold_out
from bitexp.errors import InputError, listing
from bitexp.store import Store, digest

# Formats that cannot be read are listed too, so that they are reported and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".heic", ".heif", ".avif", ".jxl", ".jp2"),
}
_TEST_FOLDERS = ("val", "valid", "validation", "test")
_UNLABELLED = "images"


@dataclass(frozen=True)
class Source:
    picture: Picture
    label: str
    is_test: bool


def _visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        found = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(found, key=lambda entry: entry.name)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every visible file at any depth. Links are followed, but not round a loop."""
    real, files = folder.resolve(), []
    for entry in [] if real in above else _visible(folder):
        path = Path(entry.path)
        files += files_under(path, above | {real}) if entry.is_dir() else [path]
    return files


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


class ImageFolder:
    """Class folders, with or without ``train`` and ``val`` above them, or one flat folder.

    Only the classes that are asked for are listed and read.
    """

    def __init__(self, root: Path, label_list: Path | None = None) -> None:
        self.root, self.notes = root, list[str]()
        self._ignored: list[Path] = []
        folders = {e.name.lower(): Path(e.path) for e in _visible(root) if e.is_dir()}
        test = next((folders[name] for name in _TEST_FOLDERS if name in folders), None)
        sides = [folders["train"], test] if "train" in folders and test else [root]
        if len(sides) == 1 and len(folders) == 1 and ("train" in folders or test):
            sides = list(folders.values())
        self._sides = [self._classes_of(side, label_list) for side in sides]
        if label_list and all(isinstance(v, Path) for s in self._sides for v in s.values()):
            raise InputError(f"a label list is for a flat folder, but {root} has class folders")
        if len(sides) == 2 and _UNLABELLED in self._sides[1] and _UNLABELLED not in self._sides[0]:
            raise InputError(f"{test} has no class folders; give its label list with --labels")
        self.classes = sorted({name for side in self._sides for name in side})

    def _classes_of(self, side: Path, label_list: Path | None) -> dict[str, Path | list[Path]]:
        entries = _visible(side)
        loose = [Path(e.path) for e in entries if not e.is_dir() and is_image(Path(e.name))]
        if folders := [entry for entry in entries if entry.is_dir()]:
            self._ignored += loose
            return {_printable(entry.name): Path(entry.path) for entry in folders}
        if not loose:
            raise InputError(f"{side} holds no images and no class folders")
        if label_list is None:
            return {_UNLABELLED: loose}
        classes = defaultdict(list)
        for path, label in read_labels(label_list, loose).items():
            classes[label].append(path)
        return dict(classes)

    def sources(
        self,
        classes: Iterable[str],
        store: Store,
        *,
        seed: int,
        per_class: int | None = None,
        drop_duplicates: bool = False,
    ) -> list[Source]:
        """The classes' images, each read once, and its side: the folder's, or else the seed's."""
        listed = [
            (path, label, side)
            for label in sorted(classes)
            for side in range(len(self._sides))
            for path in self._sample(label, side, seed, per_class)
        ]
        if not listed:
            raise InputError(f"{self.root} holds no images")
        if self._ignored:
            names = listing(_printable(str(p.relative_to(self.root))) for p in self._ignored)
            self.notes.append(f"Passed over, as not images of a class: {names}")
        paths, labels, sides = zip(*listed, strict=True)
        pictures = check_pictures(paths, store)
        if len(self._sides) == 1:
            sides = tuple(hold_out(labels, [picture.digest for picture in pictures], seed))
        sources = list(map(Source, pictures, labels, map(bool, sides)))
        tested = {s.picture.digest: s.picture.path for s in sources if s.is_test}
        twins = [s.picture for s in sources if not s.is_test and s.picture.digest in tested]
        if twins and not drop_duplicates:
            raise InputError(
                "the same file is on both sides of the split: "
                f"{listing(f'{p.path} = {tested[p.digest]}' for p in twins)}; "
                "remove one, or pass --drop-duplicates true"
            )
        if twins:
            self.notes.append(f"Left out {len(twins)} training files that are also test files.")
        return [s for s in sources if s.is_test or s.picture.digest not in tested]

    def _sample(self, label: str, side: int, seed: int, limit: int | None) -> list[Path]:
        place = self._sides[side].get(label, [])
        files = files_under(place) if isinstance(place, Path) else place
        self._ignored += [path for path in files if not is_image(path)]
        images = [path for path in files if is_image(path)]
        if limit is not None:
            images = sorted(sorted(images, key=lambda path: digest(seed, label, path.name))[:limit])
        return images


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def for_validation(sources: list[Source], seed: int) -> list[Source]:
    """The training side alone, a fifth of it standing in for the test side."""
    training = [source for source in sources if not source.is_test]
    labels, digests = [s.label for s in training], [s.picture.digest for s in training]
    held = hold_out(labels, digests, seed, "validation")
    return [Source(s.picture, s.label, bool(h)) for s, h in zip(training, held, strict=True)]


def find_twins(folder: Path, originals: list[Picture], store: Store) -> dict[str, Picture]:
    """Original's digest -> the image in the folder that has the same file stem."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder.absolute()} of adversarial images")
    by_stem = defaultdict(list)
    for path in filter(is_image, files_under(folder.absolute())):
        by_stem[path.stem].append(path)
    paired: dict[Path, Picture] = {}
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
