"""PyTorch models that MLflow saved, each running the code that was saved with it."""

import builtins
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from bitexp.errors import InputError, one_line, redact
from bitexp.models.published import Published, digest_code
from bitexp.store import digest, digest_bytes

_SWAPPING_MODULES = threading.RLock()


def is_mlflow_model(name: str) -> bool:
    """Whether the name is a URI, or a folder that MLflow saved a model in."""
    return bool(re.match(r"\w+:/", name)) or (Path(name).expanduser() / "MLmodel").is_file()


def from_mlflow(uri: str) -> Published:
    """The model at a URI or in a folder. MLflow records no preprocessing."""
    import mlflow.artifacts
    import mlflow.pytorch

    folder = Path(mlflow.artifacts.download_artifacts(uri))
    flavour = mlflow.models.Model.load(str(folder)).flavors.get("pytorch", {})
    code_folder = folder / (flavour.get("code") or "code")
    with _SavedCode(code_folder).importable():
        # A pickle then loads on any machine. An export stays on the device that it was saved from.
        network = mlflow.pytorch.load_model(str(folder), map_location="cpu")
    saved = [_digest_files(folder / flavour["model_data"]), _digest_files(code_folder)]
    # A pickle can also name classes that were not saved with it.
    return Published(network, None, None, None, None, digest(saved, digest_code(network)))


def download_to(uri: str, downloads: Path) -> Path:
    """Fetches a model into a folder that is named by its content, and returns that folder."""
    import mlflow.artifacts

    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as scratch:
        (place := Path(scratch, "model")).mkdir()
        try:
            fetched = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(place)))
        except Exception as error:
            raise InputError(f"cannot fetch {redact(uri)} ({one_line(error)})") from None
        folder = downloads / f"model-{digest(_digest_files(fetched))}"
        with FileLock(downloads / "models.lock"):
            return folder if folder.exists() else fetched.rename(folder)


def _digest_files(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): digest_bytes(path.read_bytes())
        for path in folder.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }


class _SavedCode:
    """The modules of one model's ``code_paths``, kept apart from any others of the same names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = {
            path.relative_to(folder).with_suffix("").parts[0] for path in folder.rglob("*.py")
        }
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Within this, the saved modules stand in for the process's own."""
        with _SWAPPING_MODULES:
            if self in sys.meta_path:
                yield
                return
            # MLflow puts the folder on sys.path and leaves it there.
            search_path, sys.path = sys.path, list(sys.path)
            displaced = self._swap_in(self._modules)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = self._swap_in(displaced)
                sys.path = search_path

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds a saved module for Python's import system."""
        if not self._owns(name):
            return None
        spec = PathFinder.find_spec(name, path or [str(self._folder)])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def import_statement(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: dict[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """``import`` as the saved modules see it: one inside ``forward`` runs after loading."""
        is_saved = level > 0 or self._owns(name)
        with self.importable() if is_saved else nullcontext():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _owns(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        displaced = {name: sys.modules.pop(name) for name in list(sys.modules) if self._owns(name)}
        sys.modules.update(modules)
        return displaced


class _Loader(SourceFileLoader):
    """Runs a saved module from its source, and writes no bytecode into the model's folder."""

    def __init__(self, name: str, path: str, code: _SavedCode) -> None:
        super().__init__(name, path)
        self._code = code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._code.import_statement}
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))
