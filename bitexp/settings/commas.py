"""Telling a list of numbers from one number with a thousands separator or a decimal comma."""

import re
from collections.abc import Iterator

_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
# 0,1e-3 and 0,8/255 are lists: nobody starts a mantissa or a numerator with 0.
_DECIMAL = re.compile(r"0,\d+(,0,\d+)*|[1-9]\d*,\d+([eE][-+]?\d+|/\d+)?")


def single_numbers(text: str, *, decimals: bool = True) -> Iterator[tuple[str, str]]:
    """Each stretch of a list that may be one number, as written and in its plain spelling.

    A comma that is followed by a space always separates.
    """
    pieces = re.split(r",\s|\t|\.\.", text)
    words = [word for piece in pieces for word in piece.split()]
    for stretch in dict.fromkeys([*map(str.strip, pieces), *words]):
        stretch = stretch.strip(",")
        if _has_thousands(re.sub(r"\s", ",", stretch)):
            yield stretch, re.sub(r"[,\s]", "", stretch)
        yield from _thousands_inside(stretch)
        if decimals and _DECIMAL.fullmatch(stretch):
            first = ",".join(stretch.split(",")[:2])
            yield first, first.replace(",", ".")


def _has_thousands(text: str) -> bool:
    """Whether the text reads as a number such as 1,500 or 100,352.

    50,100 and 64,128,256 do not. Nobody picks a number of five digits or more whose groups are
    each round, while that is just how lists are picked.
    """
    if not _GROUPED.fullmatch(text):
        return False
    groups = text.partition(".")[0].split(",")
    return len("".join(groups)) < 5 or not all(map(_is_round, groups))


def _is_round(digits: str) -> bool:
    number = int(digits)
    return not digits.startswith("0") and (number % 5 == 0 or number.bit_count() == 1)


def _thousands_inside(text: str) -> Iterator[tuple[str, str]]:
    """In 500,1,500 the values would fall and rise again, which 10,50,100 does not."""
    if not re.fullmatch(r"\d{1,3}(,\d{1,3})+", text):
        return
    parts = text.split(",")
    for before, thousands, units in zip(parts, parts[1:], parts[2:], strict=False):
        if 0 < int(thousands) < min(int(before), 100) and len(units) == 3:
            yield f"{thousands},{units}", thousands + units
