"""The notation for comparisons: ``tench+goldfish,thunder snake;tench,goldfish``."""

from collections.abc import Callable, Sequence

from bitexp.errors import InputError

Comparison = tuple[tuple[str, ...], ...]
_MOST_GROUPS = 1000


def parse_comparisons(
    text: str | None, classes: Sequence[str], find: Callable[[str], str]
) -> list[Comparison]:
    """Without a text, one comparison in which every class is a group."""

    def group(item: str) -> tuple[str, ...]:
        names = [item] if item in classes else _parts(item, "+")
        return tuple(find(name) for name in names)

    comparisons: list[Comparison]
    if text is None:
        comparisons = [tuple((name,) for name in classes)]
    else:
        comparisons = [tuple(map(group, _parts(each, ","))) for each in _parts(text, ";")]
    for comparison in comparisons or [()]:
        members = [name for each in comparison for name in each]
        if not 2 <= len(comparison) <= _MOST_GROUPS or not all(comparison):
            raise InputError(
                f"a comparison needs 2 to {_MOST_GROUPS} groups of classes, as in "
                f"'tench+goldfish,thunder snake'; got {len(comparison)}"
            )
        if repeated := {name for name in members if members.count(name) > 1}:
            raise InputError(f"the class {min(repeated)} is twice in one comparison")
    return list(dict.fromkeys(comparisons))


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]
