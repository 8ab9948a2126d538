"""Values as people type them: ``0, 0.1``, ``8/255``, ``1e-3``, ``0..0.3``."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

T = TypeVar("T")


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


def _items(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        text = value.strip()
        text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [item.strip() for item in re.split(separators, text) if item.strip()]
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _numbers(value: Any) -> list[Any]:
    if isinstance(value, str):
        value = re.sub(r"\s+", " ", value)
        value = re.sub(r" ?(/|\.\.) ?", r"\1", value)
    return _items(value, r"[,\s]")


def _axis(value: Any, validate: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    items = [show(value)] if isinstance(value, Span) else _numbers(value)
    if len(items) == 1 and isinstance(items[0], str) and ".." in items[0]:
        low, high = validate(items[0].split("..", 1))
        if low >= high:
            raise ValueError("a range goes from low to high")
        return Span(low, high)
    return tuple(dict.fromkeys(validate(items)))


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | int) else value


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Text = Annotated[str, BeforeValidator(_text)]

Numbers = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(_numbers)]
Epsilons = Annotated[Numbers[Share], AfterValidator(lambda sizes: tuple(dict.fromkeys(sizes)))]
Names = Annotated[tuple[T, ...], BeforeValidator(lambda value: _items(value, r"[,\t]"))]
Swept = Annotated[tuple[T, ...], Field(min_length=1), WrapValidator(_axis)]


def show(value: Any) -> str:
    """A setting as it would be typed."""
    if isinstance(value, Span):
        return f"{show(value.low)}..{show(value.high)}"
    if isinstance(value, tuple | list):
        return ",".join(map(show, value))
    if isinstance(value, float):
        if float(short := f"{value:g}") == value:
            return short
        if 0 < value < 1 and round(value * 255) / 255 == value:
            return f"{round(value * 255)}/255"
    return "" if value is None else str(value)


def brief(values: tuple[Any, ...]) -> str:
    """A list short enough for the name of a run."""
    if len(values) <= 3:
        return show(values)
    return f"{show(values[0])},...,{show(values[-1])}"
