"""A researcher's own function or class, named as FILE.py:NAME or MODULE:NAME."""

import ast
import importlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from llama_small.config.fields import OneOf
from llama_small.errors import UserError
from llama_small.storage import fingerprint

# The settings that take own code.
OWN_CODE_SETTINGS = ("variant", "optimizer", "scheduler", "loss")


def is_own_code(value: object) -> bool:
    return isinstance(value, str) and ":" in value


def short_reference(reference: str) -> str:
    """Without the file's folder, for labels and for files that people share."""
    place, _, name = reference.rpartition(":")
    return f"{PurePath(place).name}:{name}" if place else reference


def reference_from_anywhere(reference: str) -> str:
    place, _, name = reference.rpartition(":")
    file = _named_file(place)
    return f"{os.path.abspath(file)}:{name}" if file else reference


@dataclass(frozen=True)
class OneOfOrOwn(OneOf):
    """Parses one of our names, a reference to own code, or in Python the function itself."""

    def __call__(self, value: Any) -> str:
        if callable(value):
            return _reference_to(value)
        if value in self.choices:
            return str(value)
        place, _, name = str(value).rpartition(":")
        is_place = place.endswith(".py") or all(map(str.isidentifier, place.split(".")))
        if not (is_place and name.isidentifier()):
            raise ValueError(f"expected one of {', '.join(self.choices)}, or FILE.py:NAME, got {value!r}")
        return str(value)


class OwnCode:
    """The source is read once, so that what runs is what was hashed, even if the file is being edited."""

    def __init__(self, reference: str) -> None:
        self.reference = reference
        self._place, _, self.name = reference.rpartition(":")
        self._file = _named_file(self._place)
        # By file name. An installed module has none: it is known by its name alone.
        self.sources: dict[str, bytes] = {}
        if self._file:
            self._read(self._file, self._file.parent)
        elif file := _uninstalled_module_file(self._place):
            self._read(file, file.parent)

    @cached_property
    def fingerprint(self) -> str:
        texts = [source.hex() for source in self.sources.values()]
        return fingerprint(self.name, texts or self._place)

    @cached_property
    def function(self) -> Callable[..., Any]:
        module = self._run(self._file) if self._file else importlib.import_module(self._place)
        found = getattr(module, self.name, None)
        if not callable(found):
            raise UserError(f"{self._place} has no function or class {self.name}.")
        return found

    def _read(self, file: Path, folder: Path) -> None:
        """The file, and the files beside it that it imports."""
        name = file.relative_to(folder).as_posix()
        if name in self.sources:
            return
        if not file.is_file():
            raise UserError(f"{self.reference}: no file at {file}.")
        self.sources[name] = file.read_bytes().replace(b"\r\n", b"\n")
        for module in _imported_by(self.sources[name], file):
            if module != "llama_small":
                for other in [*folder.glob(f"{module}.py"), *sorted(folder.glob(f"{module}/**/*.py"))]:
                    self._read(other, folder)

    def _run(self, file: Path) -> types.ModuleType:
        # Named by its content: a notebook or a grid's worker may meet several versions of one file.
        name = "own_code_" + fingerprint(
            str(file.resolve()), [source.hex() for source in self.sources.values()]
        )
        if name in sys.modules:
            return sys.modules[name]
        own_source, *_ = self.sources.values()
        neighbours = {PurePath(source).parts[0].removesuffix(".py") for source in [*self.sources][1:]}
        for imported in [module for module in sys.modules if module.partition(".")[0] in neighbours]:
            del sys.modules[imported]
        if neighbours:
            sys.path.insert(0, str(file.resolve().parent))
        spec = importlib.util.spec_from_file_location(name, file.resolve())
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(own_source, file.resolve(), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        return module


def _named_file(place: str) -> Path | None:
    if place.endswith(".py"):
        return Path(place).expanduser()
    in_working_folder = Path(*place.split(".")).with_suffix(".py")
    return in_working_folder if in_working_folder.is_file() else None


def _uninstalled_module_file(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        spec = None
    if not spec:
        raise UserError(f"there is no module {module}. Name a file as {module}.py, or install its package.")
    return Path(spec.origin) if spec.has_location and spec.origin and not _is_installed(spec.origin) else None


def _is_installed(file: str) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(Path(file).is_relative_to(library) for library in libraries)


def _imported_by(source: bytes, file: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(source, file)))
    except SyntaxError:  # Running it shows where.
        return []
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return [module.partition(".")[0] for module in modules]


def _reference_to(function: Any) -> str:
    module = inspect.getmodule(function)
    name = getattr(function, "__name__", "")
    if not module or module.__name__ == "__main__" or getattr(module, name, None) is not function:
        raise ValueError(
            "a run records its source, so define it at the top of a file that you import "
            "(in a notebook, write one with %%writefile)"
        )
    file = inspect.getfile(module)
    is_lone_file = not module.__package__ and not _is_installed(file)
    return f"{file if is_lone_file else module.__name__}:{name}"
