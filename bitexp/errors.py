"""The errors that users see, and the wording that they share."""

import difflib
import re
from collections.abc import Iterable

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@|(?<=://)[^/\s:@]+:[^\s]*@")
_QUERY_SECRET = re.compile(r"(?i)\b(\w*(?:password|token|secret|signature|sig)=)[^&\s'\"]+")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_MOST_CHOICES = 20


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause."""


class ShapeError(InputError):
    """The model fails on images of this shape."""


class NotApplicableError(InputError):
    """A measure is undefined for this model or data, though both are valid."""


class SweepError(RuntimeError):
    """A sweep did not finish. What it did finish is kept."""


def listing(items: Iterable[object]) -> str:
    """Items joined by commas, cut short where there are too many to read."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - _MOST_CHOICES} more" if len(names) > _MOST_CHOICES else ""
    return ", ".join(names[:_MOST_CHOICES]) + rest


def unknown(kind: str, name: object, choices: Iterable[object]) -> InputError:
    """The error for a name that is not among the choices, with the nearest one."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {name!r};{hint} choices: {listing(names)}")


def redact(text: str) -> str:
    """The text without any credentials that its URLs hold."""
    return _QUERY_SECRET.sub(r"\1***", _URL_PASSWORD.sub("***@", text))


def printable(text: str) -> str:
    """The text with a file name's bytes that are not UTF-8 as escapes, so it can be written."""
    escaped = _UNDECODED_BYTE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", text)
    return escaped.encode(errors="backslashreplace").decode()


def one_line(error: BaseException) -> str:
    """An error as one short line, safe to print and to log."""
    text = printable(redact(" ".join(str(error).split())))
    if isinstance(error, InputError | SweepError):
        return text
    return f"{type(error).__name__}: {text[:400]}"
