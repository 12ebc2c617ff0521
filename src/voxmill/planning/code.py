"""The user's own code: which files a run depends on, found by reading them and never by running them."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from voxmill.config.imported import SAVED_MODEL, is_import_path
from voxmill.config.schema import Experiment
from voxmill.errors import UserError, about, suggest
from voxmill.planning.identity import Identities
from voxmill.planning.keys import digest

SAVED_NAME = f"model{SAVED_MODEL}"


@dataclass(frozen=True)
class CodeFile:
    origin: Path
    sha256: str


@dataclass(frozen=True)
class Code:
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


def find_code(settings: Experiment, identities: Identities) -> Code:
    code = Code({}, {})
    optimizer = settings.training.optimizer
    kinds = {"model": settings.model.kind, "loss": settings.loss.kind or "", "training.optimizer": optimizer.kind}
    for key, kind in kinds.items():
        role = key.rpartition(".")[2]
        with about(f"{key}.kind"):
            if role == "model" and settings.model.is_saved:
                file = _existing(Path(kind).expanduser())
                code.imports[role], code.files[SAVED_NAME] = SAVED_NAME, CodeFile(file, identities.sha256(file))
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
        _collect(place, roots, files)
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
    """The working directory, and what an editable install of the project added to Python's path."""
    added = (Path(entry).resolve() for entry in sys.path if entry)
    return [Path.cwd(), *(p for p in added if p.is_relative_to(Path.cwd()) and not _is_environment(p))]


def _is_environment(folder: Path) -> bool:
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


def _collect(module: str, roots: list[Path], files: dict[str, CodeFile]) -> None:
    """Add the module's files, and those of the project that they import."""
    for name, file in _files_of(module, roots):
        found = CodeFile(file, source_hash(file))
        if name not in files:
            files[name] = found
            for imported in _imports(_parse(file), Path(name).parent.parts):
                _collect(imported, roots, files)
        elif files[name].sha256 != found.sha256:
            raise UserError(f"{file} and {files[name].origin} would be the same module. Rename one.")


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) + 1 - node.level] if node.level else ()), *filter(None, [node.module])]
            yield from filter(None, (".".join(parts) for parts in [base, *([*base, a.name] for a in node.names)]))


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
