"""A user's own axes, such as ``decay=0,1e-3; width=16..64; activation=relu,tanh``."""

import keyword
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from bitexp.settings.names import split_names, split_outside_quotes
from bitexp.settings.values import Number, Span, Swept, Whole, as_items, show

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBERS = re.compile(r"[-+\s,./\d]*\d([-+\s,./\d]|(?<=[\d.])[eE](?=[-+]?\d))*")
_WHOLE_NUMBERS = re.compile(r"([-+\s,\d]|\.\.)+")
_LONGEST_LABEL = 100
# A range that spans this factor or more is searched on a log scale.
_WIDE_RANGE = 100
_EXAMPLE = '"decay=0,1e-3; width=16,32"'


@dataclass(frozen=True)
class OwnAxis:
    """``values`` are numbers, a ``Span`` of them, or labels. ``objects`` are what labels mean."""

    name: str
    values: tuple[Any, ...]
    objects: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_logarithmic(self) -> bool:
        """Whether it is a range over orders of magnitude."""
        values = self.values
        return isinstance(values, Span) and 0 < values.low * _WIDE_RANGE <= values.high

    def argument(self, value: Any) -> Any:
        """What the user's function gets for one of the values."""
        return self.objects[value] if self.objects else value

    def __str__(self) -> str:
        if all(isinstance(value, float) and value.is_integer() for value in self.values):
            # Without their points, these would read back as whole numbers.
            joint = ".." if isinstance(self.values, Span) else ","
            return f"{self.name}={joint.join(map(repr, self.values))}"
        return f"{self.name}={show(self.values)}"


def _numbers_in(text: str) -> tuple[Any, ...]:
    kind: Any = Swept[Whole] if _WHOLE_NUMBERS.fullmatch(text) else Swept[Number]
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _meaning(word: str) -> Any:
    if _NUMBERS.fullmatch(word):
        with suppress(ValueError):
            (number,) = _numbers_in(word)
            return number
    return _WORDS.get(word.lower(), word)


def _label(value: Any, position: int) -> str:
    """Text that is the same in every process, which an object's address is not."""
    text = getattr(value, "__name__", None) or " ".join(str(value).split())
    if text == "<lambda>" or " at 0x" in text or not 0 < len(text) <= _LONGEST_LABEL:
        return f"{type(value).__name__} {position}"
    return text


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _axis(name: Any, given: Any) -> OwnAxis:
    if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot name an argument; write axes as {_EXAMPLE}")
    if isinstance(given, str):
        text = given.strip().removeprefix("[").removesuffix("]")
        if _NUMBERS.fullmatch(text):
            return OwnAxis(name, _numbers_in(text))
        given = list(map(_meaning, split_names(text)))
    items = [
        item.item() if getattr(item, "shape", None) == () else item for item in as_items(given)
    ]
    if not items:
        raise ValueError(f"{name} has no values; write axes as {_EXAMPLE}")
    if {type(item) for item in items} in ({bool}, {int}):
        return OwnAxis(name, tuple(dict.fromkeys(items)))
    if all(map(_is_number, items)):
        return OwnAxis(name, tuple(dict.fromkeys(map(float, items))))
    objects: dict[str, Any] = {}
    for position, item in enumerate(items, 1):
        label = _label(item, position)
        is_taken = label in objects and not (isinstance(item, str) and item == objects[label])
        objects[f"{label} {position}" if is_taken else label] = item
    return OwnAxis(name, tuple(objects), objects)


def _axes(value: Any) -> tuple[OwnAxis, ...]:
    if isinstance(value, str):
        # A quoted first value is recognised only after a separator.
        parts = split_outside_quotes(re.sub(r'=\s*"', '=\t"', value), ";")
        pairs = [part.partition("=")[::2] for part in parts if part]
        if any("=" in text and '"' not in text for _, text in pairs):
            raise ValueError(f"a semicolon separates axes, as in {_EXAMPLE}")
        value = {name.strip(): text for name, text in pairs}
        if len(value) < len(pairs):
            raise ValueError("an axis is named twice")
    if not isinstance(value, Mapping):
        raise ValueError(f"give a dictionary of names and values, or text such as {_EXAMPLE}")
    return tuple(_axis(name, values) for name, values in value.items())


Axes = Annotated[Any, BeforeValidator(_axes)]
