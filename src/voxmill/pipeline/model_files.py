"""A finished model's files, as far as they can be handled without torch, which takes seconds and gigabytes."""

import io
import logging
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmill.errors import UserError, check_format
from voxmill.files import atomic_write, files_in
from voxmill.pipeline.folders import RunFolder
from voxmill.pipeline.hashing import digest, hash_file

FORMAT = 2
"""The version of checkpoints and of `model.pt`."""
TRUST_VARIABLE = "VOXMILL_TRUST_CODE"

log = logging.getLogger(__name__)


def find_model_file(path: Path) -> Path:
    """Return the `model.pt` that a path stands for: that of a run or of an experiment's model, or the file itself."""
    if (path / "MLmodel").is_file():
        path = RunFolder(path / "data").model_file
    file = RunFolder(path).model_file if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"{file} does not exist. Name an experiment's `model` folder, the folder of a run that has finished, "
            "or a model.pt."
        )
    if path.is_dir() and (failure := RunFolder(path).learnt_nothing):
        log.warning("this run learnt nothing: %s", failure)
    return file


class _Skipped(dict):
    """What stands in for a tensor, and for any other object that is not plain data."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()


class _PlainDataUnpickler(pickle.Unpickler):
    """Reads the plain data in a pickle. It imports nothing that the pickle names, and so runs none of its code."""

    def find_class(self, module: str, name: str) -> type:
        return _Skipped

    def persistent_load(self, reference: Any) -> None:
        return None


def read_without_tensors(file: Path) -> dict[str, Any]:
    """Return the content of a `model.pt`, with an empty dict in place of each tensor."""
    try:
        with zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            stored = _PlainDataUnpickler(io.BytesIO(archive.read(name))).load()
        check_format(stored["format"], FORMAT, file)
    except (zipfile.BadZipFile, pickle.UnpicklingError, ValueError, LookupError, TypeError):
        raise UserError(f"{file} is no model of voxmill's, or is damaged. Copy it again.") from None
    if "task" not in stored:
        raise UserError(f"{file} is a checkpoint, which lacks the settings. Name the run's model.pt.")
    return stored


def is_trusted(trust_code: bool) -> bool:
    """Return whether the user trusts a model's code: by saying so where they name it, or in their environment."""
    return trust_code or os.environ.get(TRUST_VARIABLE) == "1"


def check_code(
    file: Path, import_path: str | None, needs_code: bool, settings: Mapping[str, Any], trust_code: bool
) -> None:
    """Refuse a model whose code is missing, or that would run code which the user has not said they trust."""
    code = RunFolder(file.parent).code
    if needs_code and not code.is_dir():
        raise UserError(f"{file} is of your own model, and needs the run's folder `code` beside it. Copy that too.")
    if import_path is None or is_trusted(trust_code):
        return
    # The file may be a stranger's, so its text is quoted, and cannot steer the terminal.
    call = f"{import_path!a} with the arguments {settings.get('args', {})!a}"
    if names := [own.relative_to(code).as_posix() for own in _code_files(file)]:
        call += f", and what that imports of {names!a} in {code}"
    raise UserError(
        f"{file} would run code: {call}. That can do whatever you can. If you trust it, give --trust-code; in a "
        "config, `trust_code: true` beside `from`; in Python, trust_code=True, or for MLflow "
        f'model_config={{"trust_code": True}}; or set {TRUST_VARIABLE}=1.'
    )


def _code_files(model_file: Path) -> list[Path]:
    return [file for file in files_in(RunFolder(model_file.parent).code) if "__pycache__" not in file.parts]


def identify_model(file: Path, sha256: Callable[[Path], str] = hash_file) -> str:
    """Return a hash of a model with its code."""
    code = {own.relative_to(file.parent).as_posix(): sha256(own) for own in _code_files(file)}
    return digest(sha256(file), code)


@dataclass(frozen=True)
class AppliedModel:
    """A finished model that an experiment applies, as planning has found it."""

    file: Path
    identity: str
    is_trusted: bool

    def copy_to(self, run: RunFolder) -> list[Path]:
        """Copy the model and its code into a run's folder, where they stay as they are. Return the copies."""
        copies = []
        for file in [*_code_files(self.file), self.file]:
            copies.append(run.model_file if file == self.file else run.path / file.relative_to(self.file.parent))
            with atomic_write(copies[-1]) as partial:
                shutil.copyfile(file, partial)
        if identify_model(run.model_file) != self.identity:
            raise UserError(f"{self.file} changed after the jobs were planned. Call snakemake again.", "model.from")
        return copies
