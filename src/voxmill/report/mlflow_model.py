"""Writing a run as an MLflow model. Such a model is a folder with a description, so writing it needs no MLflow."""

import json
import platform
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from voxmill.pipeline.folders import RunFolder

DATA = "data"
"""The folder within a model that holds `model.pt` and the user's own code."""
# These are recorded with a run, but are not installed for applying its model. voxmill is on no registry, so whatever
# pip found there under that name would be a stranger's.
NOT_REQUIRED = ("python", "snakemake", "voxmill")


def write_mlflow_model(
    run: RunFolder, folder: Path, parameters: Sequence[Mapping[str, Any]], inputs: Sequence[str] = ()
) -> None:
    """Write a copy of a run's model into a new folder.

    Args:
        run: The run, which has been scored.
        folder: Where to write the model.
        parameters: The parameters of its `predict`, as an MLflow signature lists them.
        inputs: The names of the arrays that it takes. If they are given, MLflow accepts only NumPy arrays for them.
    """
    data = RunFolder(folder / DATA)
    data.path.mkdir(parents=True)
    shutil.copyfile(run.model_file, data.model_file)
    if run.code.is_dir():
        shutil.copytree(run.code, data.code, ignore=shutil.ignore_patterns("__pycache__"))
    versions = run.record().versions
    # It names no environment, since MLflow could not install voxmill into one.
    flavour = {
        "loader_module": "voxmill.pyfunc",
        "data": DATA,
        "python_version": versions.get("python", platform.python_version()),
        # MLflow passes on only those keys of `model_config` that are listed here.
        "config": {"trust_code": False},
    }
    description: dict[str, Any] = {
        "flavors": {"python_function": flavour},
        "metadata": {"run": run.path.name, "scores": run.scores()},
    }
    if parameters or inputs:
        description["signature"] = _signature(parameters, inputs)
    (folder / "MLmodel").write_text(yaml.safe_dump(description, allow_unicode=True), encoding="utf-8")
    (folder / "requirements.txt").write_text(_requirements(versions), encoding="utf-8")


def _signature(parameters: Sequence[Mapping[str, Any]], inputs: Sequence[str]) -> dict[str, str | None]:
    """Return a signature as `MLmodel` stores it.

    MLflow refuses any array whose type or number of axes differs from the signature's, such as a 16-bit image for a
    model that saw 8 bits. Only a tensor of objects with one free axis lets all arrays pass.
    """
    any_array = {"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}
    return {
        "inputs": json.dumps([{"name": name} | any_array for name in inputs]) if inputs else None,
        "outputs": None,
        "params": json.dumps(parameters) if parameters else None,
    }


def _requirements(versions: Mapping[str, str]) -> str:
    """Return a `requirements.txt` with the versions that a run was trained with."""
    lines = [f"# Also install voxmill {versions.get('voxmill', '')} or newer, from its source. It is on no registry."]
    for package, version in versions.items():
        if package not in NOT_REQUIRED and version != "unknown":
            # A build such as +cpu belongs to the machine, and not to the model.
            lines.append(f"{package}=={version.partition('+')[0]}")
    return "".join(f"{line}\n" for line in lines)
