"""Values as people type them: ``0, 0.1``, ``8/255``, ``1e-3``, ``0..0.3``."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from bitexp.errors import printable
from bitexp.settings.commas import single_numbers
from bitexp.settings.names import as_item, split_names

T = TypeVar("T")
_Validate = Callable[[Any], tuple[Any, ...]]


class Span(NamedTuple):
    """A range to search, both ends included."""

    low: Any
    high: Any


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"0\d+", value):
        raise ValueError("a comma separates values; write numbers like 2048 and 0.05")
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(value)
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number like 0.1, 1e-3 or 8/255") from None


def _whole_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        raise ValueError(f"it is ambiguous; write {value.replace('.', '')} or {value[:-4]}")
    return _number(value)


def _without_brackets(text: str) -> str:
    text = text.strip()
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def as_items(value: Any) -> list[Any]:
    """The items of a list, a range or an array, or else the one value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _names(value: Any) -> list[Any]:
    return split_names(_without_brackets(value)) if isinstance(value, str) else as_items(value)


def _numbers(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return as_items(value)
    text = re.sub(r"\s*(/|\.\.)\s*", r"\1", _without_brackets(value))
    return text.replace(",", " ").split()


def _refuse_ambiguous(value: Any, validate: _Validate) -> None:
    """Refuses text such as 1,500 if the setting could take it as one number too."""
    if not isinstance(value, str):
        return
    text = _without_brackets(value)
    # Brackets mark a list, but in [1,500, 2,500] the spaces say which commas separate.
    if text != value.strip() and not re.search(r",\s", text):
        return
    for written, number in single_numbers(text):
        try:
            validate([number])
        except ValidationError:
            continue
        if re.search(r"[,\s]0\d", written):
            raise ValueError(f"a comma separates values, as does a space; write {number}")
        several = ", ".join(_numbers(written))
        raise ValueError(
            f"{written} is ambiguous; write {number} for one value, or '{several}' for a list"
        )


def _distinct(value: Any, validate: _Validate) -> tuple[Any, ...]:
    _refuse_ambiguous(value, validate)
    return tuple(dict.fromkeys(validate(_numbers(value))))


def _axis(value: Any, validate: _Validate) -> tuple[Any, ...]:
    items = [show(value)] if isinstance(value, Span) else _numbers(value)
    if len(items) == 1 and isinstance(items[0], str) and ".." in items[0]:
        low, high = validate(items[0].split("..", 1))
        if low >= high:
            raise ValueError("a range goes from low to high")
        return Span(low, high)
    return _distinct(value, validate)


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | int) else value


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Text = Annotated[str, BeforeValidator(_text)]

Numbers = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(_numbers)]
Epsilons = Annotated[tuple[Share, ...], Field(min_length=1), WrapValidator(_distinct)]
Names = Annotated[tuple[T, ...], BeforeValidator(_names)]
Swept = Annotated[tuple[T, ...], Field(min_length=1), WrapValidator(_axis)]


def show(value: Any) -> str:
    """A setting as it would be typed, in a form that reads back as the same value."""
    if isinstance(value, Span):
        return f"{show(value.low)}..{show(value.high)}"
    if isinstance(value, tuple | list):
        return _show_list(value)
    if isinstance(value, float):
        if float(short := f"{value:g}") == value:
            return short
        if 0 < value < 1 and round(value * 255) / 255 == value:
            return f"{round(value * 255)}/255"
    return "" if value is None else printable(str(value))


def _show_list(values: tuple[Any, ...] | list[Any]) -> str:
    items = [as_item(show(item)) if isinstance(item, str) else show(item) for item in values]
    text = ",".join(items)
    if all(isinstance(item, int | float) for item in values):
        has_fractions = any(isinstance(item, float) for item in values)
        if any(single_numbers(text, decimals=has_fractions)):
            return ", ".join(items)
    return text


def brief(values: tuple[Any, ...]) -> str:
    """A list short enough for the name of a run."""
    if len(values) <= 3:
        return show(values)
    return f"{show(values[0])},...,{show(values[-1])}"
