"""Which spellings name one class."""

from collections import defaultdict
from collections.abc import Iterable

from bitexp.data.imagenet import plain_name, synsets, tidy_name


def group_spellings(names: Iterable[str]) -> list[list[str]]:
    """The names in groups that differ only in letter case, spaces or underscores, in order.

    Case does tell classes apart in single letters, as in sets of handwriting, and between
    ImageNet's Cardigan, a dog, and its cardigan.
    """
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[plain_name(name)].append(name)
    groups: list[list[str]] = []
    for plain, spellings in alike.items():
        if len(spellings) > 1 and (len(plain) <= 1 or _are_imagenet_classes(spellings)):
            by_case = defaultdict(list)
            for name in spellings:
                by_case[tidy_name(name)].append(name)
            groups += by_case.values()
        else:
            groups.append(spellings)
    return groups


def _are_imagenet_classes(spellings: list[str]) -> bool:
    return len(set(spellings) & {names[0] for names in synsets().values()}) > 1
