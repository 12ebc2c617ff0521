"""The user's own code: which files a run depends on, found by reading them and never by running them."""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from voxmill.config.imported import SAVED_MODEL, is_import_path
from voxmill.config.schema import Experiment
from voxmill.errors import UserError, error_prefix, suggest
from voxmill.planning.identity import HashCache
from voxmill.planning.keys import digest
from voxmill.planning.search_path import Addition, find_additions

SAVED_NAME = f"model{SAVED_MODEL}"


@dataclass(frozen=True)
class CodeFile:
    origin: Path
    sha256: str


@dataclass(frozen=True)
class UserCode:
    imports: dict[str, str]
    """For each of model, loss and optimizer that is not built in: "module:name", or the saved model's file."""
    files: dict[str, CodeFile]
    """By their place in the run's copy."""

    def has_file_of(self, role: str) -> bool:
        """Rather than its being built in, or in an installed package."""
        place = self.imports.get(role, "").partition(":")[0]
        return any(
            name in self.files for name in (place, *(place.replace(".", "/") + end for end in (".py", "/__init__.py")))
        )

    def key(self) -> str:
        return digest({name: file.sha256 for name, file in self.files.items()})


def find_code(settings: Experiment, hashes: HashCache) -> UserCode:
    code = UserCode({}, {})
    optimizer = settings.training.optimizer
    kinds = {"model": settings.model.kind, "loss": settings.loss.kind or "", "training.optimizer": optimizer.kind}
    for key, kind in kinds.items():
        role = key.rpartition(".")[2]
        with error_prefix(f"{key}.kind"):
            if role == "model" and settings.model.is_saved:
                file = _existing(Path(kind).expanduser())
                code.imports[role], code.files[SAVED_NAME] = SAVED_NAME, CodeFile(file, hashes.sha256(file))
            elif is_import_path(kind):
                code.imports[role] = _resolve(kind, code.files, settings)
    if settings.training.tensorboard and not _is_installed("tensorboard", settings):
        raise UserError("training.tensorboard: TensorBoard is not installed. Run `pip install tensorboard`.")
    return code


def source_hash(file: Path) -> str:
    """The same with any system's line ends."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _resolve(kind: str, files: dict[str, CodeFile], settings: Experiment) -> str:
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
        if "." in file.stem or (parts := file.relative_to(root).with_suffix("").parts)[0] in sys.stdlib_module_names:
            raise UserError(f"Python cannot import {place} under that name. Rename the file.")
        place, roots = ".".join(parts).removesuffix(".__init__"), [root, *roots]
    elif not all(map(str.isidentifier, place.split("."))):
        raise UserError(f'"{place}" is no module. Write FILE.py:NAME or MODULE.NAME.')

    if found := dict(_files_of(place, roots)):
        _check_defines(list(found.values())[-1], name.partition(".")[0])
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
    """An environment of the user's own may have what this one lacks."""
    return settings.environment not in ("cpu", "cuda") or importlib.util.find_spec(package) is not None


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
    """Those that importing it runs: each package's `__init__.py`, then its own. None if it is not the project's."""
    parts = module.split(".")
    if parts[0] == "voxmill" or parts[0] in sys.stdlib_module_names:
        return
    for root in roots:
        packages = [Path(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1)]
        own = packages[-1] if (root / packages[-1]).is_file() else Path(*parts[:-1], f"{parts[-1]}.py")
        if (root / own).is_file():
            yield from ((name.as_posix(), root / name) for name in [*packages[:-1], own] if (root / name).is_file())
            return


@dataclass
class _Collector:
    """Follows imports through the project's files, as Python would."""

    roots: list[Path]
    files: dict[str, CodeFile]
    unknown_addition: str = ""
    """The place of a change to `sys.path` that reading could not follow."""

    def collect(self, module: str) -> None:
        """Add the module's files, and those of the project that they import."""
        for name, file in list(_files_of(module, self.roots)):
            found = CodeFile(file, source_hash(file))
            if name not in self.files:
                self.files[name] = found
                self._follow(file, Path(name).parent.parts)
            elif self.files[name].sha256 != found.sha256:
                raise UserError(f"{file} and {self.files[name].origin} would be the same module. Rename one.")

    def _follow(self, file: Path, package: tuple[str, ...]) -> None:
        tree = _parse(file)
        steps: list[Addition | _Import] = [*find_additions(tree, file), *_imports(tree, package)]
        for step in sorted(steps, key=lambda step: step.line):
            if isinstance(step, _Import):
                self._check_found(step.module.partition(".")[0])
                self.collect(step.module)
            elif step.folders is None:
                self.unknown_addition = f"{file}, line {step.line}"
            else:
                folders = [folder for folder in step.folders if not _is_environment(folder)]
                self.roots = folders + self.roots if step.comes_first else self.roots + folders

    def _check_found(self, package: str) -> None:
        if not self.unknown_addition or package in sys.modules or importlib.util.find_spec(package):
            return
        if not any((root / package).is_dir() or (root / f"{package}.py").is_file() for root in self.roots):
            raise UserError(
                f"{self.unknown_addition} adds to sys.path what only running it would tell, so {package} cannot be "
                "found, and neither its changes be noticed nor a copy be kept. Put its folder on PYTHONPATH, or write "
                'it out, as in sys.path.append("lib").'
            )


class _Import(NamedTuple):
    line: int
    module: str


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[_Import]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_Import(node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) + 1 - node.level] if node.level else ()), *filter(None, [node.module])]
            for parts in [base, *([*base, alias.name] for alias in node.names)]:
                if parts:
                    yield _Import(node.lineno, ".".join(parts))


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is no valid Python: {error}. Mend it, and save it as UTF-8.") from None


def _check_defines(file: Path, name: str) -> None:
    tree = _parse(file)
    defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    # Whatever else could bind the name leaves it to the import to tell.
    others = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "asname")}
    if not others & {name, "*", "__getattr__"}:
        raise UserError(f'{file} defines no "{name}". {suggest(name, defined) if defined else "Add it."}')
