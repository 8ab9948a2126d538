"""A digest of a user's function, which changes whenever what it does may have changed."""

import dis
import hashlib
import io
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

# What Python adds to a class by itself, or fills in later.
_CLASS_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
# Code that uses these can reach a definition without naming it.
_LOOK_UPS = {"getattr", "globals", "vars", "eval", "__dict__"}


class Fingerprint(NamedTuple):
    """The digest, and the names of the user's modules whose code it covers."""

    digest: str
    modules: tuple[str, ...]


def fingerprint(function: Any) -> Fingerprint:
    """Covers its code, defaults and closure, and the globals and helpers that it refers to.

    Installed libraries count by name and version, except the one that the function itself is in.
    Where in a file the code stands does not count.
    """
    content = io.BytesIO()
    describer = _Describer(content, _package_of(getattr(function, "func", function)))
    describer.dump(function)
    digest = hashlib.sha256(content.getvalue()).hexdigest()[:32]
    return Fingerprint(digest, tuple(sorted(describer.modules)))


def _package_of(value: Any) -> str:
    """A user's package can be installed again with other code and the same version."""
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    is_given = package in ("bitexp", "torch", *sys.stdlib_module_names)
    return "" if is_given else package


def _is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in ("bitexp", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None or module_name == "__main__":
        # Compiled packages have submodules with no file of their own.
        return "." in module_name and _is_library(module_name.rpartition(".")[0])
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, in its inner functions too."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


class _Describer(cloudpickle.Pickler):
    """Pickles for a digest. Pickle alone would name an importable function and omit its code."""

    def __init__(self, file: io.BytesIO, own_package: str) -> None:
        super().__init__(file)
        self._own_package = own_package
        self.modules: set[str] = set()
        self._seen: dict[Any, int] = {}

    def persistent_id(self, value: Any) -> Any:
        """What stands for the value, or ``None`` if its pickle will do."""
        if isinstance(value, FunctionType | ModuleType | type):
            return self._definition(value)
        if isinstance(value, CodeType):
            arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
            instructions = (value.co_code, value.co_exceptiontable, value.co_names, arguments)
            return repr(instructions), list(value.co_consts)
        # A cached function would pickle as its name.
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__]
        # Sets and tensors pickle differently in each process.
        if isinstance(value, set | frozenset):
            return "set", sorted(value, key=repr)
        if hasattr(type(value), "untyped_storage"):
            return str(value.dtype), value.detach().cpu().double().numpy()
        return None

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] == self._own_package or not _is_library(module)

    def _definition(self, value: Any) -> Any:
        if value in self._seen:
            return self._seen[value]
        self._seen[value] = len(self._seen)
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        is_local = "<locals>" in getattr(value, "__qualname__", "")
        if self._is_own(module):
            self.modules.add(module)
        elif not is_local:
            version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
            return f"{module} {getattr(value, '__qualname__', '')} {version}"
        if isinstance(value, ModuleType):
            return module
        if isinstance(value, type):
            attributes = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
            return value.__bases__, attributes
        names = sorted(_names_in(value.__code__))
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        if "globals" in names or "eval" in names:
            used += _definitions_in(value.__globals__)
        imported = _imported_by(value.__code__, value.__globals__)
        members = _members_of([*used, *closure, *imported], names, self._is_own)
        defaults = (value.__defaults__, value.__kwdefaults__)
        return value.__code__, defaults, vars(value), closure, used, imported, members


def _imported_by(code: CodeType, namespace: dict[str, Any]) -> list[ModuleType]:
    """The modules that the code's own import statements give, which may not have run yet."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    modules = []
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                modules.append(__import__(step.argval, namespace, None, names.argval, level.argval))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            modules += _imported_by(inner, namespace)
    return modules


def _definitions_in(namespace: dict[str, Any]) -> list[Any]:
    """A module's functions and classes."""
    return [each for _, each in sorted(namespace.items()) if isinstance(each, FunctionType | type)]


def _members_of(values: list[Any], names: list[str], is_own: Callable[[str], bool]) -> list[Any]:
    """What code with these names can reach through the user's modules, as in ``helpers.step``."""
    waiting, visited, members = list(values), set(), []
    while waiting:
        module = waiting.pop()
        if not isinstance(module, ModuleType) or module in visited or not is_own(module.__name__):
            continue
        visited.add(module)
        found = [vars(module)[name] for name in names if name in vars(module)]
        if _LOOK_UPS.intersection(names):
            found += _definitions_in(vars(module))
        members += found
        waiting += found
    return members
