"""ImageNet's class names, and finding a folder's class by wnid, index or name."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from bitexp.errors import InputError, listing, printable, unknown
from bitexp.settings.names import as_item

WNID = re.compile(r"n\d{8}")
# Fixed-width exports and text copied from web pages leave these behind.
_INVISIBLE = re.compile("[\0\xad\u200b\ufeff]")

# The bit-vector paper's two WordNet sets, as inclusive ranges of class indices.
_FISH = [(0, 6), (389, 397)]
WORDNET_SETS = {
    "broad": {
        "aquatic vertebrate": _FISH,
        "reptile": [(33, 68)],
        "carnivore": [(151, 299), (356, 362), (387, 388)],
        "insect": [(300, 326)],
        "natural object": [(948, 957), (977, 977), (984, 984), (987, 990), (998, 998)],
    },
    "subclasses": {
        "fish": _FISH,
        "snake": [(52, 68)],
        "working dog": [(222, 250), (252, 252)],
        "butterfly": [(321, 326)],
        "plant": [(985, 986)],
    },
}


@cache
def synsets() -> dict[str, list[str]]:
    """wnid -> names, in the order of the class indices."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {
        wnid: info.label_name_to_description(wnid, detailed=False).split(", ")
        for wnid in info.label_names()
    }


def tidy_name(text: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def plain_name(text: str) -> str:
    """A name without its letter case, and with spaces for underscores."""
    return tidy_name(printable(text).replace("_", " ")).casefold()


@cache
def _aliases() -> dict[str, list[str]]:
    return {
        wnid: [wnid, str(index), *map(plain_name, names)]
        for index, (wnid, names) in enumerate(synsets().items())
    }


def _known_as(folder: str) -> list[str]:
    """What else a folder can be called, if its name is a wnid, an index or one class's name."""
    name = plain_name(folder)
    if name in _aliases():
        return _aliases()[name]
    matches = [aliases for aliases in _aliases().values() if name in aliases]
    return matches[0] if len(matches) == 1 else []


def wnid_of(folder: str) -> str:
    """The wnid of the ImageNet class that a name means, or the empty string."""
    return next(iter(_known_as(folder)), "")


def display_name(folder: str) -> str:
    """The ImageNet name of a wnid. Any other name stays as it is."""
    name = folder.lower()
    return synsets().get(name, [folder])[0] if WNID.fullmatch(name) else folder


def _described(folders: Sequence[str]) -> list[str]:
    """Each class as it can be typed, or by its ImageNet name."""
    return [
        as_item(f, also="+;") if display_name(f) == f else f"{display_name(f)} ({f})"
        for f in folders
    ]


def find_class(wanted: str, folders: Sequence[str]) -> str:
    """The class that a folder name, wnid, index, name or whole words of a name mean."""
    text = plain_name(wanted)
    tests = (
        lambda folder: folder == wanted,
        lambda folder: plain_name(folder) == text,
        lambda folder: text in _known_as(folder),
        lambda folder: any(f" {text} " in f" {name} " for name in _known_as(folder)[2:]),
    )
    for test in tests:
        matches = [folder for folder in folders if test(folder)]
        if len(matches) > 1:
            raise InputError(f"the class {wanted!r} is ambiguous: {listing(_described(matches))}")
        if matches:
            return matches[0]
    error = unknown("class", wanted, _described(folders))
    if any(text in map(plain_name, re.split("[,+;]", folder)) for folder in folders):
        raise InputError(f"{error}; a name with a comma, + or ; goes in double quotes")
    raise error


def choose_classes(wanted: Sequence[str], folders: Sequence[str], seed: int) -> dict[str, str]:
    """Class -> its top-level label, for a list of classes or the name of a set."""
    name = wanted[0].lower() if len(wanted) == 1 and wanted[0] not in folders else ""
    if name == "random":
        chosen = sorted(np.random.default_rng(seed).permutation(len(folders))[:100])
        return {folders[index]: folders[index] for index in chosen}
    if name not in WORDNET_SETS:
        return {f: f for f in [find_class(item, folders) for item in wanted] or folders}
    tops = {
        str(index): top
        for top, ranges in WORDNET_SETS[name].items()
        for first, last in ranges
        for index in range(first, last + 1)
    }
    indices = {folder: known[1] for folder in folders if (known := _known_as(folder))}
    present = {folder: tops[index] for folder, index in indices.items() if index in tops}
    if not present:
        raise InputError(f"no class here is in the set {name!r}: {listing(_described(folders))}")
    return present
