"""The user's model, loss and optimizer. A run imports its own copy, so an edit never reaches it half-way."""

import importlib
import importlib.machinery
import operator
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from voxmill.delivery import keep
from voxmill.errors import UserError, wrap_user_errors
from voxmill.files import atomic_write
from voxmill.planning.code import UserCode, source_hash
from voxmill.planning.identity import hash_file

_imported_from: list[Path] = []


class _CopyFirst:
    """Finds modules in the run's copy, even where the user's code has put their originals first on `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if path is not None or name == "__pycache__":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, list(map(str, _imported_from)))
        if spec and spec.submodule_search_locations:
            # A package without an `__init__.py` would otherwise look through `sys.path` again.
            spec.submodule_search_locations = [str(_imported_from[0] / name)]
        return spec


def copy_code(code: UserCode, folder: Path) -> None:
    for name, file in code.files.items():
        if not _holds(folder / name, file.sha256):
            if (folder / name).exists():
                keep(folder.parent, [folder / name])
            with atomic_write(folder / name) as partial:
                shutil.copyfile(file.origin, partial)
                if not _holds(partial, file.sha256):
                    raise UserError(f"{file.origin} changed after the jobs were planned. Call snakemake again.")


def import_code(path: str, folder: Path) -> Any:
    """What "module:name" stands for, from that folder if the module is there."""
    _use(folder.absolute())
    module, _, name = path.partition(":")
    for taken in {entry.name.removesuffix(".py") for entry in folder.glob("*")} & sys.modules.keys():
        if not _is_from(folder.absolute(), sys.modules[taken]):
            raise UserError(f"a library that voxmill uses is named {taken} too. Rename your own.")
    with wrap_user_errors(f"importing {path}"):
        return operator.attrgetter(name)(importlib.import_module(module))


def _holds(file: Path, sha256: str) -> bool:
    return file.exists() and (source_hash if file.suffix == ".py" else hash_file)(file) == sha256


def _is_from(folder: Path, module: ModuleType) -> bool:
    """A package without an `__init__.py` has a path, but no file."""
    found = getattr(module, "__dict__", {})
    path = found.get("__path__")
    return f"{folder}/" in str(found.get("__file__") or (path if isinstance(path, list) else ""))


def _use(folder: Path) -> None:
    """Forget any other run's modules, which may have the same names."""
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
