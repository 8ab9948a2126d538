"""The ``groups`` setting: Python lists, brought to the notation that flags use."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from bitexp.settings.names import as_item, quoted, split_outside_quotes


def _as_text(value: Any) -> Any:
    """A list of groups, each a class or a list of classes, or a list of such lists."""
    if not _is_list(value):
        return value
    if any(_is_list(inner) for item in value if _is_list(item) for inner in item):
        return ";".join(_comparison(item) if _is_list(item) else str(item) for item in value)
    if any(map(_is_list, value)):
        return _comparison(value)
    items = [str(item) for item in value]
    if all(_holds(item, ",") for item in items):
        return ";".join(items)
    return ",".join(quoted(item) if _holds(item, ",;") else item for item in items)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _holds(text: str, separators: str) -> bool:
    return len(split_outside_quotes(text, separators)) > 1


def _comparison(groups: Any) -> str:
    return ",".join(_group(group if _is_list(group) else [group]) for group in groups)


def _group(classes: Any) -> str:
    if len(classes) == 0 or any(map(_is_list, classes)):
        raise ValueError("a group is a class or a list of one or more classes")
    if len(classes) == 1:
        return as_item(str(classes[0]), also="+;")
    # Without quotes, a+b would mean the class of that name if there is one.
    return "+".join(quoted(str(name)) for name in classes)


Groups = Annotated[str | None, BeforeValidator(_as_text)]
