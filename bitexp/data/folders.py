"""Folders of photographs: their classes, and their training and test sides."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bitexp.data.class_names import group_spellings
from bitexp.data.imagenet import tidy_name, wnid_of
from bitexp.data.label_list import read_labels
from bitexp.data.labelled import UNLABELLED, Source, split_sources
from bitexp.data.layout import Side, files_under, read_side, side_folders
from bitexp.data.pictures import check_pictures, is_image
from bitexp.errors import InputError, listing, printable
from bitexp.store import Store, digest

# Class -> its folders, or its image files.
Places = dict[str, list[Path]]


class ImageFolder:
    """Class folders, with or without ``train`` and ``val`` above them, or one flat folder.

    Only the classes that are asked for are listed and read. ``notes`` says what was passed over
    or merged.
    """

    def __init__(self, root: Path, label_list: Path | None = None) -> None:
        self.root, self.notes = root, list[str]()
        folders, self._ignored = side_folders(root)
        sides = [read_side(folder, label_list) for folder in folders]
        if label_list and not any(side.images for side in sides):
            raise InputError(f"a label list is for a flat folder, but {root} has class folders")
        self._ignored += [path for side in sides for path in side.passed_over]
        self._sides = _places_of_classes(sides)
        self._merge_spellings()
        self.has_own_split = len(sides) == 2
        if self.has_own_split:
            self._match_test_classes(folders[1])
        self.classes = sorted({name for side in self._sides for name in side})

    def _merge_spellings(self) -> None:
        """Gives each class one name: the training side's most used."""
        uses = [Counter({name: len(side[name]) for name in sorted(side)}) for side in self._sides]
        groups = group_spellings(name for side in uses for name, _ in side.most_common())
        merged = [group for group in groups if len(group) > 1]
        for name, *others in merged:
            for side in self._sides:
                for other in side.keys() & others:
                    side[name] = sorted(side.get(name, []) + side.pop(other))
        if merged:
            spellings = listing(" = ".join(group) for group in merged)
            self.notes.append(f"Taken as spellings of one class: {spellings}.")

    def _match_test_classes(self, folder: Path) -> None:
        """The two sides may name one class differently, as by wnid and by index."""
        train, test = self._sides
        if not train.keys() >= test.keys():
            names = {wnid_of(name) or tidy_name(name): name for name in train.keys() - test.keys()}
            for name in sorted(test.keys() - train.keys()):
                test[names.pop(wnid_of(name) or tidy_name(name), name)] = test.pop(name)
        # Class folders that are all new are a detector's hardest test, and no mistake.
        if UNLABELLED in test and not train.keys() & test.keys():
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
        quiet: bool = True,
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
            names = listing(printable(str(p.relative_to(self.root))) for p in self._ignored)
            self.notes.append(f"Passed over, as not images of a class: {names}")
        paths, labels, sides = zip(*listed, strict=True)
        pictures = check_pictures(paths, store, quiet=quiet)
        sources, notes = split_sources(
            pictures,
            labels,
            [printable(str(path.relative_to(self.root))) for path in paths],
            list(map(bool, sides)) if self.has_own_split else None,
            seed=seed,
            drop_duplicates=drop_duplicates,
        )
        self.notes += notes
        return sources

    def _sample(self, label: str, side: int, seed: int, limit: int | None) -> list[Path]:
        files = []
        for place in self._sides[side].get(label, []):
            files += files_under(place) if place.is_dir() else [place]
        self._ignored += [path for path in files if not is_image(path)]
        images = [path for path in files if is_image(path)]
        if limit is not None:
            images = sorted(sorted(images, key=lambda path: digest(seed, label, path.name))[:limit])
        return images


def _places_of_classes(sides: list[Side]) -> list[Places]:
    # A list that serves both sides is read once, so that no line can label an image of each.
    listed: dict[Path, list[Path]] = defaultdict(list)
    for side in sides:
        if side.label_list:
            listed[side.label_list] += side.images
    labels: dict[Path, str] = {}
    for label_list, images in listed.items():
        labels |= read_labels(label_list, images)
    found = []
    for side in sides:
        places = {printable(folder.name): [folder] for folder in side.class_folders}
        for image in side.images:
            places.setdefault(labels.get(image, UNLABELLED), []).append(image)
        found.append(places)
    return found
