"""Finding a user's function by its name, and knowing when its code has changed."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from bitexp.errors import InputError, one_line, unknown
from bitexp.settings.user_function import UserFunction, checked_fingerprint
from bitexp.store import digest

# Not ``__main__``, so that a script's own entry point stays idle.
_FILE_MODULE = "__user_file__"


def names_code(text: Any) -> bool:
    """Whether this has the form ``FILE.py:function``."""
    return isinstance(text, str) and text.rpartition(":")[0].endswith(".py")


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _function_in(text: str) -> Callable[..., Any]:
    place, _, name = text.rpartition(":")
    if not (place and name.isidentifier()):
        raise InputError(f"{text} names no function; write FILE.py:build or package.module:build")
    if names_code(text) and not Path(place).expanduser().is_file():
        raise InputError(f"there is no file {Path(place).expanduser().absolute()}")
    try:
        if names_code(text):
            defined = runpy.run_path(str(Path(place).expanduser()), run_name=_FILE_MODULE)
        else:
            defined = vars(resolve_name(f"{place}:"))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {place}: {one_line(error)}") from error
    if not callable(defined.get(name)):
        functions = [key for key, each in defined.items() if callable(each) and key[0] != "_"]
        raise unknown(f"function in {place}", name, functions)
    return defined[name]


def _statements(file: Path) -> str:
    """What a Python file does, without its comments and layout."""
    return ast.dump(ast.parse(file.read_bytes())) if file.suffix == ".py" and file.is_file() else ""


@dataclass(frozen=True)
class NamedFunction(UserFunction):
    """A function that was given as an object, or as text that names it."""

    @classmethod
    def find(cls, given: str | Callable[..., Any]) -> Self:
        """Its digest also covers the whole of each of the user's files that it draws on.

        The script that runs the sweep is left out of that, so that its axes can grow.
        """
        files = [Path(str(given).rpartition(":")[0]).expanduser()] if names_code(given) else []
        with _importing_from(files[0].resolve().parent if files else Path.cwd()):
            function = _function_in(given) if isinstance(given, str) else given
            name = getattr(getattr(function, "func", function), "__name__", "the function")
            code, modules = checked_fingerprint(function, name)
        for module in (sys.modules.get(each) for each in modules if each != "__main__"):
            files.append(Path(getattr(module, "__file__", None) or ""))
        return cls(name, digest(code, list(map(_statements, files))), modules, function)

    def takes(self, argument: str) -> bool:
        """Whether its signature names the argument."""
        return argument in inspect.signature(self.call).parameters

    def bound(self, arguments: Mapping[str, Any]) -> Self:
        """The function with its arguments filled in. Refuses ones that it cannot take."""
        try:
            inspect.signature(self.call).bind(**arguments)
        except TypeError as error:
            raise InputError(f"the axes do not fit {self.name}: {error}") from None
        return replace(self, call=partial(self.call, **arguments))
