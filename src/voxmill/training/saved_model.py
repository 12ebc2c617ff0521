"""A run's `model.pt`, which is data: any code that it names runs only if the user trusts it."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError
from voxmill.files import files_in
from voxmill.pipeline.folders import RunFolder
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.training import checkpoints

TRUST_VARIABLE = "VOXMILL_TRUST_CODE"
log = logging.getLogger(__name__)


def model_file(run: Path) -> Path:
    file = RunFolder(run).model_file if run.is_dir() else run
    if not file.is_file():
        raise UserError(f"{file} does not exist. Name the folder of a run that has finished, or its model.pt.")
    if run.is_dir() and (failure := RunFolder(run).learnt_nothing):
        log.warning("this run learnt nothing: %s", failure)
    return file


def load_model(file: Path, trust_code: bool = False) -> dict[str, Any]:
    """Read a model. One that names code to run is refused, unless the user trusts that code."""
    try:
        saved = checkpoints.load(file)
    except checkpoints.DamagedCheckpoint:
        raise UserError(
            f"{file} is no model of voxmill's, or is damaged. Copy it again, or delete it and call snakemake."
        ) from None
    if "task" not in saved:
        raise UserError(f"{file} is a checkpoint, which lacks the settings. Name the run's model.pt.")
    code = RunFolder(file.parent).code
    if saved["needs_code"] and not code.is_dir():
        raise UserError(f"{file} is of your own model, and needs the run's folder `code` beside it. Copy that too.")
    if saved["import"] is not None and not (trust_code or os.environ.get(TRUST_VARIABLE) == "1"):
        raise UserError(
            f"{file} would run code: {_what_it_runs(saved, code)}. That can do whatever you can. If you trust it, "
            f'give --trust-code; in Python, model_config={{"trust_code": True}}; or set {TRUST_VARIABLE}=1.'
        )
    return saved


def _what_it_runs(saved: dict[str, Any], code: Path) -> str:
    """Describe the call. The file is a stranger's, so its text is quoted, and cannot steer the terminal."""
    files = [file.relative_to(code).as_posix() for file in files_in(code) if "__pycache__" not in file.parts]
    call = f"{saved['import']!a} with the arguments {saved['model'].get('args', {})!a}"
    return f"{call}, and what that imports of {files!a} in {code}" if files else call


def load_planned_model(file: Path, run: PlannedRun) -> dict[str, Any]:
    """Read a run's model within its experiment. There the config says what code is run, and the file has no say."""
    saved = load_model(file, trust_code=True)
    planned = {"kind": run.settings.model.kind, "args": run.settings.model.args}
    return saved | {"import": run.code.imports.get("model"), "model": saved["model"] | planned}


def saved_means(saved: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: mean.numpy() for name, mean in saved.get("means", {}).items()}
