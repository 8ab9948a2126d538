"""Folders of photographs: their classes, and their training and test sides."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitexp.data.imagenet import tidy_name, wnid_of
from bitexp.data.label_list import read_labels
from bitexp.data.pictures import Picture, check_pictures, is_image
from bitexp.data.splits import hold_out
from bitexp.errors import InputError, listing
from bitexp.store import Store, digest

_TEST_FOLDERS = ("val", "valid", "validation", "test")
# The second is where our own figures go when a sweep is run from inside its data folder.
_NOT_DATA = ("__MACOSX", "mlruns")
_UNLABELLED = "images"


@dataclass(frozen=True)
class Source:
    picture: Picture
    label: str
    is_test: bool


def _visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        found = [e for e in entries if not e.name.startswith(".") and e.name not in _NOT_DATA]
    return sorted(found, key=lambda entry: entry.name)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every visible file at any depth. Links are followed, but not round a loop."""
    real, files = folder.resolve(), []
    for entry in [] if real in above else _visible(folder):
        path = Path(entry.path)
        files += files_under(path, above | {real}) if entry.is_dir() else [path]
    return files


class ImageFolder:
    """Class folders, with or without ``train`` and ``val`` above them, or one flat folder.

    Only the classes that are asked for are listed and read.
    """

    def __init__(self, root: Path, label_list: Path | None = None) -> None:
        self.root, self.notes = root, list[str]()
        self._ignored: list[Path] = []
        sides = self._side_folders()
        self._sides = [self._classes_of(side, label_list) for side in sides]
        if label_list and all(isinstance(v, Path) for s in self._sides for v in s.values()):
            raise InputError(f"a label list is for a flat folder, but {root} has class folders")
        if len(sides) == 2:
            self._match_test_classes(sides[1])
        self.classes = sorted({name for side in self._sides for name in side})

    def _side_folders(self) -> list[Path]:
        folders = {e.name.lower(): Path(e.path) for e in _visible(self.root) if e.is_dir()}
        train, test = (
            folders.get("train"),
            next((folders[n] for n in _TEST_FOLDERS if n in folders), None),
        )
        if train and test:
            self._ignored += [folder for folder in folders.values() if folder not in (train, test)]
            return [train, test]
        if len(folders) == 1 and (train or test):
            return list(folders.values())
        # A class may be called train too, but then it holds images and not class folders.
        if any(entry.is_dir() for side in (train, test) if side for entry in _visible(side)):
            raise InputError(
                f"{self.root} has {listing(folders)}; a split needs train and one of "
                f"{listing(_TEST_FOLDERS)}, or give one of these folders as the data"
            )
        return [self.root]

    def _classes_of(self, side: Path, label_list: Path | None) -> dict[str, Path | list[Path]]:
        entries = _visible(side)
        loose = [Path(e.path) for e in entries if not e.is_dir() and is_image(Path(e.name))]
        folders = [Path(entry.path) for entry in entries if entry.is_dir()]
        if broken := [
            e.path for e in entries if not (Path(e.path).exists() or is_image(Path(e.name)))
        ]:
            raise InputError(f"these links lead nowhere: {listing(broken)}")
        if len(folders) >= max(len(loose), 1):
            self._ignored += loose
            return {_printable(folder.name): folder for folder in folders}
        if not loose:
            raise InputError(f"{side} holds no images and no class folders")
        if label_list is None:
            if folders:
                raise InputError(
                    f"{side} mixes images with folders ({listing(f.name for f in folders)}); keep "
                    "one kind"
                )
            return {_UNLABELLED: loose}
        self._ignored += folders
        classes = defaultdict(list)
        for path, label in read_labels(label_list, loose).items():
            classes[label].append(path)
        return dict(classes)

    def _match_test_classes(self, folder: Path) -> None:
        """The two sides may name one class differently, as by wnid and by index."""
        train, test = self._sides
        if not train.keys() >= test.keys():
            names = {wnid_of(name) or tidy_name(name): name for name in train.keys() - test.keys()}
            for name in sorted(test.keys() - train.keys()):
                test[names.pop(wnid_of(name) or tidy_name(name), name)] = test.pop(name)
        if not train.keys() & test.keys():
            raise InputError(
                f"{folder} shares no class with train; if it is flat, give its label list with "
                "--labels"
            )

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
