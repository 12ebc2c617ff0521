"""A run's `model.pt`, and what applying it must not overwrite."""

import fnmatch
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError
from voxmill.runs import RunFolder
from voxmill.training import checkpoints

log = logging.getLogger(__name__)


def model_file(run: Path) -> Path:
    file = RunFolder(run).model_file if run.is_dir() else run
    if not file.is_file():
        raise UserError(f"{file} does not exist. Name the folder of a run that has finished, or its model.pt.")
    if run.is_dir() and (failure := RunFolder(run).learnt_nothing):
        log.warning("this run learnt nothing: %s", failure)
    return file


def load_model(file: Path) -> dict[str, Any]:
    try:
        saved = checkpoints.load(file)
    except checkpoints.Damaged:
        raise UserError(
            f"{file} is no model of voxmill's, or is damaged. Copy it again, or delete it and call snakemake."
        ) from None
    if "task" not in saved:
        raise UserError(f"{file} is a checkpoint, which lacks the settings. Name the run's model.pt.")
    if saved["needs_code"] and not RunFolder(file.parent).code.is_dir():
        raise UserError(f"{file} is of your own model, and needs the run's folder `code` beside it. Copy that too.")
    return saved


def saved_means(saved: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: mean.numpy() for name, mean in saved.get("means", {}).items()}


def check_output(output: Path, patterns: Iterable[str], inputs: Iterable[Path], overwrite: bool) -> None:
    """`patterns` are the paths that were given, and `inputs` the files that they stand for."""
    target = output.resolve()
    for given in (Path(pattern).resolve() for pattern in patterns):
        is_read = target.suffix.lower() != ".csv" and given == target.parent
        if is_read or (not given.exists() and fnmatch.fnmatchcase(str(target), str(given))):
            raise UserError(f"{output} would change the input, as one more of its files. Name a place outside it.")
    for file in inputs:
        if target.is_relative_to(file.resolve()) or file.resolve().is_relative_to(target):
            raise UserError(f"{output} would change the input {file}. Name another output.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists. Name another output, or give --overwrite.")
