"""The user's own model, loss and optimizer: finding their files, copying them into a run, and importing them.

Planning finds the files that a run depends on by reading them, and never by running them. A run imports its own
copy, so an edit never reaches it half-way.
"""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import operator
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from voxmill.config.experiment import Experiment
from voxmill.config.model import SAVED_MODEL, is_import_path
from voxmill.errors import UserError, error_prefix, suggest, wrap_user_errors
from voxmill.files import atomic_write
from voxmill.pipeline.delivery import keep
from voxmill.pipeline.hashing import HashCache, digest, hash_file
from voxmill.pipeline.sys_path import Addition, find_additions

# The name of a saved model in a run's copy.
SAVED_NAME = f"model{SAVED_MODEL}"
_imported_from: list[Path] = []
"""The folder of the copy that is imported from at present, or nothing before the first import."""


@dataclass(frozen=True)
class CodeFile:
    """One of the user's files: where it was found, and the hash of its content."""

    origin: Path
    sha256: str


@dataclass(frozen=True)
class UserCode:
    """All of the user's code that a run depends on."""

    imports: dict[str, str]
    """For each of model, loss and optimizer that is not built in: "module:name", or the saved model's file."""
    files: dict[str, CodeFile]
    """The files, by their place in the run's copy."""

    def has_file_of(self, role: str) -> bool:
        """Return whether the model, loss or optimizer is in the user's files, rather than built in or installed."""
        place = self.imports.get(role, "").partition(":")[0]
        module_path = place.replace(".", "/")
        return any(name in self.files for name in (place, f"{module_path}.py", f"{module_path}/__init__.py"))

    def key(self) -> str:
        """Return a hash of the names and the content of all the files."""
        return digest({name: file.sha256 for name, file in self.files.items()})


def find_code(settings: Experiment, hashes: HashCache) -> UserCode:
    """Return the user's code that the settings name, with all the project's files that it imports."""
    code = UserCode({}, {})
    optimizer = settings.training.optimizer
    kinds = {"model": settings.model.kind, "loss": settings.loss.kind or "", "training.optimizer": optimizer.kind}
    for key, kind in kinds.items():
        role = key.rpartition(".")[2]
        with error_prefix(key=f"{key}.kind"):
            if role == "model" and settings.model.is_saved:
                file = _existing(Path(kind).expanduser())
                code.imports[role] = SAVED_NAME
                code.files[SAVED_NAME] = CodeFile(file, hashes.sha256(file))
            elif is_import_path(kind):
                code.imports[role] = _resolve(kind, code.files, settings)
    if settings.training.tensorboard and not _is_installed("tensorboard", settings):
        raise UserError("TensorBoard is not installed. Run `pip install tensorboard`.", key="training.tensorboard")
    return code


def copy_code(code: UserCode, folder: Path) -> None:
    """Copy the user's files into a run's folder. A copy that has been edited there is moved aside, and not deleted."""
    for name, file in code.files.items():
        if not _holds(folder / name, file.sha256):
            if (folder / name).exists():
                keep(folder.parent, [folder / name])
            with atomic_write(folder / name) as partial:
                shutil.copyfile(file.origin, partial)
                if not _holds(partial, file.sha256):
                    raise UserError(f"{file.origin} changed after the jobs were planned. Call snakemake again.")


def import_code(path: str, folder: Path) -> Any:
    """Return what "module:name" stands for, imported from that folder if the module is there."""
    _use(folder.absolute())
    module, _, name = path.partition(":")
    for taken in {entry.name.removesuffix(".py") for entry in folder.glob("*")} & sys.modules.keys():
        if not _is_from(folder.absolute(), sys.modules[taken]):
            raise UserError(f"a library that voxmill uses is named {taken} too. Rename your own.")
    with wrap_user_errors(f"importing {path}"):
        return operator.attrgetter(name)(importlib.import_module(module))


def source_hash(file: Path) -> str:
    """Return the hash of a source file, which is the same with any system's line ends."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _resolve(kind: str, files: dict[str, CodeFile], settings: Experiment) -> str:
    """Return "module:name" for an import path, and add the project's files that it needs to `files`."""
    place, _, name = kind.rpartition(":" if ":" in kind else ".")
    if name in ("py", "pt", "pth", "onnx") or not all(map(str.isidentifier, name.split("."))):
        raise UserError(
            f'"{kind}" names no class or function. Write FILE.py:NAME or MODULE.NAME. '
            f"A model without source is a {SAVED_MODEL} file of torch.export; weights go in training.init_from."
        )
    roots = _project_roots()
    if place.endswith(".py"):
        file = _existing(Path(place).expanduser())
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        parts = file.relative_to(root).with_suffix("").parts
        if "." in file.stem or parts[0] in sys.stdlib_module_names:
            raise UserError(f"Python cannot import {place} under that name. Rename the file.")
        place = ".".join(parts).removesuffix(".__init__")
        roots = [root, *roots]
    elif not all(map(str.isidentifier, place.split("."))):
        raise UserError(f'"{place}" is no module. Write FILE.py:NAME or MODULE.NAME.')

    module_files = [file for _, file in _files_of(place, roots)]
    if module_files:
        _check_defines(module_files[-1], name.partition(".")[0])
        _Collector(roots, files).collect(place)
    elif not _is_installed(place.partition(".")[0], settings):
        raise UserError(
            f"there is no {place.replace('.', '/')}.py in {Path.cwd()}, and no such package is installed. "
            "Check the path, or install it."
        )
    return f"{place}:{name}"


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise UserError(f"{file} does not exist. Relative paths start at {Path.cwd()}.")
    return file.absolute()


def _is_installed(package: str, settings: Experiment) -> bool:
    """Return whether jobs can import a package. An environment of the user's own may have what this one lacks."""
    return settings.environment not in ("auto", "cpu", "cuda") or importlib.util.find_spec(package) is not None


def _project_roots() -> list[Path]:
    """Return the working directory, what an editable install of the project added to the path, and PYTHONPATH."""
    given = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    on_path = (Path(entry).resolve() for entry in sys.path if entry)
    added = [*(folder for folder in on_path if folder.is_relative_to(Path.cwd())), *given]
    return [Path.cwd(), *(folder for folder in added if not _is_environment(folder))]


def _is_environment(folder: Path) -> bool:
    """Tell whether a folder holds installed packages, as a cluster's modules put on PYTHONPATH too."""
    if {"site-packages", "dist-packages"} & set(folder.parts) or any(folder.glob("*.dist-info")):
        return True
    return any(folder.is_relative_to(Path(prefix).resolve()) for prefix in (sys.prefix, sys.base_prefix))


def _files_of(module: str, roots: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the files that importing a module runs, each after its place in the copy.

    They are each package's `__init__.py`, and then the module's own file. There are none unless it is the project's.
    """
    parts = module.split(".")
    if parts[0] == "voxmill" or parts[0] in sys.stdlib_module_names:
        return
    for root in roots:
        packages = [Path(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1)]
        module_file = packages[-1] if (root / packages[-1]).is_file() else Path(*parts[:-1], f"{parts[-1]}.py")
        if (root / module_file).is_file():
            for name in [*packages[:-1], module_file]:
                if (root / name).is_file():
                    yield name.as_posix(), root / name
            return


class _Import(NamedTuple):
    line: int
    module: str


@dataclass
class _Collector:
    """A collector of the project's files, which follows their imports as Python would."""

    roots: list[Path]
    files: dict[str, CodeFile]
    unknown_addition: str = ""
    """The place of a change to `sys.path` that reading could not follow."""

    def collect(self, module: str) -> None:
        """Add the module's files, and those of the project that they import."""
        for name, file in list(_files_of(module, self.roots)):
            code_file = CodeFile(file, source_hash(file))
            if name not in self.files:
                self.files[name] = code_file
                self._follow(file, Path(name).parent.parts)
            elif self.files[name].sha256 != code_file.sha256:
                raise UserError(f"{file} and {self.files[name].origin} would be the same module. Rename one.")

    def _follow(self, file: Path, package: tuple[str, ...]) -> None:
        """Follow a file's imports and its changes to `sys.path`, in the order of their lines."""
        tree = _parse(file)
        statements: list[Addition | _Import] = [*find_additions(tree, file), *_imports(tree, package)]
        for statement in sorted(statements, key=lambda statement: statement.line):
            if isinstance(statement, _Import):
                self._check_found(statement.module.partition(".")[0])
                self.collect(statement.module)
            elif statement.folders is None:
                self.unknown_addition = f"{file}, line {statement.line}"
            else:
                folders = [folder for folder in statement.folders if not _is_environment(folder)]
                self.roots = folders + self.roots if statement.comes_first else self.roots + folders

    def _check_found(self, package: str) -> None:
        """Refuse a package that cannot be found after a change to `sys.path` that reading could not follow."""
        if not self.unknown_addition or package in sys.modules or importlib.util.find_spec(package):
            return
        if not any((root / package).is_dir() or (root / f"{package}.py").is_file() for root in self.roots):
            raise UserError(
                f"{self.unknown_addition} adds to sys.path what only running it would tell, so {package} cannot be "
                "found, and neither its changes be noticed nor a copy be kept. Put its folder on PYTHONPATH, or write "
                'it out, as in sys.path.append("lib").'
            )


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[_Import]:
    """Yield each module that a file in that package may import. In `from a import b`, `a.b` may be one too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_Import(node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) + 1 - node.level]) if node.level else []
            if node.module:
                base.append(node.module)
            for parts in [base, *([*base, alias.name] for alias in node.names)]:
                if parts:
                    yield _Import(node.lineno, ".".join(parts))


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is no valid Python: {error}. Mend it, and save it as UTF-8.") from None


def _check_defines(file: Path, name: str) -> None:
    """Refuse a file that cannot define that name."""
    tree = _parse(file)
    defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    # Whatever else could bind the name leaves it to the import to tell.
    others = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "asname")}
    if not others & {name, "*", "__getattr__"}:
        raise UserError(f'{file} defines no "{name}". {suggest(name, defined) if defined else "Add it."}')


class _CopyFirst:
    """A finder of modules in the run's copy, even where the user's code put their originals first on `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        """Return the spec of a top-level module in the copy, or `None` to leave it to the other finders."""
        if path is not None or name == "__pycache__":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, list(map(str, _imported_from)))
        if spec and spec.submodule_search_locations:
            # A package without an `__init__.py` would otherwise look through `sys.path` again.
            spec.submodule_search_locations = [str(_imported_from[0] / name)]
        return spec


def _holds(file: Path, sha256: str) -> bool:
    """Return whether a file exists and has that hash."""
    hash_of = source_hash if file.suffix == ".py" else hash_file
    return file.exists() and hash_of(file) == sha256


def _is_from(folder: Path, module: ModuleType) -> bool:
    """Return whether a module was imported from a folder. A package without `__init__.py` has a path, but no file."""
    attributes = getattr(module, "__dict__", {})
    path = attributes.get("__path__")
    return f"{folder}/" in str(attributes.get("__file__") or (path if isinstance(path, list) else ""))


def _use(folder: Path) -> None:
    """Import from that folder from now on, and forget any other run's modules, which may have the same names."""
    if _imported_from == [folder]:
        return
    for earlier in _imported_from:
        if str(earlier) in sys.path:
            sys.path.remove(str(earlier))
        for name, module in list(sys.modules.items()):
            if _is_from(earlier, module):
                del sys.modules[name]
    _imported_from[:] = [folder]
    sys.path.insert(0, str(folder))
    if _CopyFirst not in sys.meta_path:
        sys.meta_path.insert(0, _CopyFirst)
    importlib.invalidate_caches()
