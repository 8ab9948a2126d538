"""Recipes: YAML files of settings, the user's own or the ones that come with bitexp."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from bitexp.errors import InputError, one_line, unknown
from bitexp.settings.names import as_item, split_names

_LARGEST_RECIPE = 100_000
PATH_SETTINGS = (
    *("data", "labels", "adversarial", "calibration"),
    *("model", "models", "module", "weights"),
)
_ONE_OBJECTIVE, _SEVERAL_OBJECTIVES = ("objective", "direction"), ("objectives", "directions")
_UNSET = ("", "~", "null")
# YAML would make four values of [1,500, 2,500]. As text it gets the checks that a flag gets.
_UNEVEN_NUMBERS = re.compile(r"(?=.*\d,\d)(?=.*, )\[[-\d ,./e]*\]")


def bundled_recipes() -> dict[str, Path]:
    """``experiment/name`` -> file. A wheel holds them in the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = next(p for p in (package / "projects", package.parent / "projects") if p.is_dir())
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(folder.glob("*/*.yaml"))}


def with_recipe(experiment: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values laid over the recipe that their ``config`` names. An empty one is unset."""
    overrides = dict(values)
    name = overrides.pop("config", None)
    recipe = read_recipe(_locate(experiment, str(name))) if name else {}
    replaced: tuple[str, ...]
    if "objectives" in overrides:
        replaced = (*_ONE_OBJECTIVE, *_SEVERAL_OBJECTIVES)
    else:
        replaced = _SEVERAL_OBJECTIVES if "objective" in overrides else ()
    merged = {k: v for k, v in recipe.items() if k not in replaced} | overrides
    return {k: v for k, v in merged.items() if not (isinstance(v, str) and v in _UNSET)}


def _locate(experiment: str, name: str) -> Path:
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    recipes = {
        key.partition("/")[2]: path
        for key, path in bundled_recipes().items()
        if key.startswith(f"{experiment}/")
    }
    for short, path in recipes.items():
        if name in (short, f"{experiment}/{short}", f"projects/{experiment}/{short}.yaml"):
            return path
    raise InputError(f"no file {Path(name).absolute()}, and {unknown('recipe', name, recipes)}")


def read_recipe(path: Path) -> dict[str, Any]:
    """A recipe's settings as text, so that they are read exactly as flags are."""
    if path.stat().st_size > _LARGEST_RECIPE:
        raise InputError(f"{path} is larger than a recipe may be ({_LARGEST_RECIPE:,} bytes)")
    try:
        text = path.read_text(encoding="utf-8-sig").expandtabs()
        root = yaml.compose(text, yaml.BaseLoader)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of the form 'setting: value'")
    settings: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: write lines of the form 'setting: value'")
        name = key.value.replace("-", "_")
        if name in settings:
            raise InputError(f"{where}: {name} is set twice")
        written = text[node.start_mark.index : node.end_mark.index]
        if name == "groups":
            settings[name] = _value(node, where, depth=3, seen=set())
        elif name == "axes" and isinstance(node, yaml.MappingNode):
            lines = (_axis_text(axis, values, text, where) for axis, values in node.value)
            settings[name] = "; ".join(lines)
        elif _UNEVEN_NUMBERS.fullmatch(written):
            settings[name] = written
        else:
            settings[name] = _value(node, where, depth=1, seen=set())
        if name in PATH_SETTINGS:
            settings[name] = _with_anchors(name, settings[name], path, where)
    return settings


def _value(node: yaml.Node, where: str, *, depth: int, seen: set[yaml.Node]) -> Any:
    """A node as text, or as lists of text at most ``depth`` deep."""
    if isinstance(node, yaml.ScalarNode):
        return node.value.strip()
    # Aliases of lists within lists could make a small file fill the memory.
    if not isinstance(node, yaml.SequenceNode) or depth == 0 or node in seen:
        raise InputError(
            f"{where}: a setting takes a value or a flat list of values; only groups may nest "
            "lists, three deep and without aliases"
        )
    seen.add(node)
    return [_value(item, where, depth=depth - 1, seen=seen) for item in node.value]


def _axis_text(key: yaml.Node, node: yaml.Node, recipe: str, where: str) -> str:
    """One line under ``axes`` as the flag takes it."""
    written = recipe[node.start_mark.index : node.end_mark.index]
    values = _value(node, where, depth=1, seen=set())
    if _UNEVEN_NUMBERS.fullmatch(written):
        values = written
    elif isinstance(values, list):
        values = ", ".join(as_item(value, also=";=") for value in values)
    return f"{_value(key, where, depth=0, seen=set())}={values}"


def _with_anchors(name: str, value: str | list[str], recipe: Path, where: str) -> str | list[str]:
    if isinstance(value, list):
        return [_anchored(item, recipe, where) for item in value]
    if name in ("weights", "models"):
        return ",".join(as_item(_anchored(file, recipe, where)) for file in split_names(value))
    return _anchored(value, recipe, where)


def _anchored(value: str, recipe: Path, where: str) -> str:
    """A relative path means the one beside the recipe, unless that could be a mistake."""
    # A network in a weights file, or a function in a Python file.
    for mark in "#:":
        file, _, selector = value.rpartition(mark)
        if file and (recipe.parent / file).is_file():
            return _anchored(file, recipe, where) + mark + selector
    beside, here = (recipe.parent / value).resolve(), Path(value).resolve()
    if value in _UNSET or beside == here or not beside.exists():
        return value
    if here.exists():
        raise InputError(f"{where}: {value} could mean {beside} or {here}; write the full path")
    return str(beside)
