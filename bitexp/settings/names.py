"""Lists of names as text. A name that holds a separator goes in double quotes, as in CSV."""

import re

_QUOTED = r'"(?:[^"]|"")*"'
_NEEDS_QUOTES = re.compile(r'[,\t"]|^[\s\[]|\s$')


def split_outside_quotes(text: str, separators: str) -> list[str]:
    """The parts between any of the separators, stripped. They keep their quotes."""
    # A quote opens only where a name starts, so that 12" and 7" are names as they stand.
    tokens = re.findall(rf"(?:^|(?<=[,;+\t])) *{_QUOTED}|.", text, flags=re.DOTALL)
    parts = [""]
    for token in tokens:
        if len(token) == 1 and token in separators:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def split_names(text: str) -> list[str]:
    """The names in a list such as ``cat, "dog, small"``."""
    return [unquoted(part) for part in split_outside_quotes(text, ",\t") if part]


def quoted(name: str) -> str:
    """The name in double quotes, with its own doubled."""
    return '"' + name.replace('"', '""') + '"'


def unquoted(text: str) -> str:
    """The name that the text stands for, whether or not it is in quotes."""
    return text[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, text) else text


def as_item(name: str, *, also: str = "") -> str:
    """The name as an item of a list: quoted if it must be, or if it holds any of ``also``."""
    needs_quotes = _NEEDS_QUOTES.search(name) or any(mark in name for mark in also)
    return quoted(name) if needs_quotes else name
