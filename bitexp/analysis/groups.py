"""The notation for comparisons: ``tench+goldfish,thunder snake;tench,goldfish``."""

from collections import Counter
from collections.abc import Callable, Sequence

from bitexp.data.imagenet import display_name
from bitexp.errors import InputError
from bitexp.settings.names import split_outside_quotes, unquoted

Comparison = tuple[tuple[str, ...], ...]
_MOST_GROUPS = 1000


def parse_comparisons(
    text: str | None, classes: Sequence[str], find: Callable[[str], str]
) -> list[Comparison]:
    """Without a text, one comparison in which every class is a group.

    A name that holds a comma, a plus or a semicolon goes in double quotes. ``find`` gives the
    class that a name means.
    """
    known = {name.casefold() for name in classes}

    def group(item: str) -> tuple[str, ...]:
        names = [item] if item.casefold() in known else split_outside_quotes(item, "+")
        if not all(names):
            raise InputError(
                f"the group {item!r} has a + with no class beside it; if the + is part of a "
                "name, put the name in double quotes"
            )
        return tuple(find(unquoted(name)) for name in names)

    comparisons: list[Comparison]
    if text is None:
        comparisons = [tuple((name,) for name in classes)]
    elif all("," in each and each.casefold() in known for each in _parts(text, ";")):
        # A list of names that all hold commas looks like a list of comparisons.
        comparisons = [tuple(map(group, _parts(text, ";")))]
    else:
        comparisons = [tuple(map(group, _parts(each, ","))) for each in _parts(text, ";")]
    for comparison in comparisons:
        _check(comparison)
    return list(dict.fromkeys(comparisons))


def group_names(comparison: Comparison, classes: Sequence[str]) -> list[str]:
    """Groups by their classes' names, or by folder where two classes share a name."""
    names = {folder: display_name(folder) for folder in classes}
    uses = Counter(names.values())
    shown = {folder: name if uses[name] == 1 else folder for folder, name in names.items()}
    return ["+".join(shown[label] for label in group) for group in comparison]


def _parts(text: str, separator: str) -> list[str]:
    return [part for part in split_outside_quotes(text, separator) if part]


def _check(comparison: Comparison) -> None:
    if not 2 <= len(comparison) <= _MOST_GROUPS:
        raise InputError(
            f"a comparison needs 2 to {_MOST_GROUPS} groups of classes, as in "
            f"'tench+goldfish,thunder snake'; got {len(comparison)}"
        )
    uses = Counter(name for group in comparison for name in group)
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise InputError(f"the class {min(repeated)} is twice in one comparison")
