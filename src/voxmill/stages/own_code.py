"""The user's model, loss and optimizer. A run imports its own copy, so an edit never reaches it half-way."""

import importlib
import operator
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from voxmill.errors import UserError, blaming
from voxmill.files import replacing
from voxmill.planning.code import Code, source_hash
from voxmill.planning.identity import hash_file

_imported_from: list[Path] = []


def copy_code(code: Code, folder: Path) -> None:
    for name, file in code.files.items():
        if not _holds(folder / name, file.sha256):
            with replacing(folder / name) as partial:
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
    with blaming(f"importing {path}"):
        return operator.attrgetter(name)(importlib.import_module(module))


def _holds(file: Path, sha256: str) -> bool:
    return file.exists() and (source_hash if file.suffix == ".py" else hash_file)(file) == sha256


def _is_from(folder: Path, module: ModuleType) -> bool:
    """A package without an `__init__.py` has a path, but no file."""
    found = getattr(module, "__dict__", {})
    return f"{folder}/" in str(found.get("__file__") or getattr(found.get("__path__"), "_path", ""))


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
    importlib.invalidate_caches()
