"""The best run as an MLflow model. That is a folder with a description, so writing it needs no MLflow."""

import json
import platform
import shutil
from pathlib import Path
from typing import Any

import yaml

from voxmill.files import remove_partials, scratch_path_for
from voxmill.planning.paths import Paths
from voxmill.report.ranking import SeedGroup
from voxmill.runs import RunFolder

# By the kind of data: what `predict` takes besides it.
PARAMETERS = {
    "images": [
        {"name": "output", "type": "string", "default": "segmentation", "shape": None},
        {"name": "axes", "type": "string", "default": "", "shape": None},
        {"name": "voxel_size", "type": "double", "default": [], "shape": [-1]},
        {"name": "mirrors", "type": "boolean", "default": False, "shape": None},
    ]
}


def save_best(paths: Paths, groups: list[SeedGroup]) -> list[Path]:
    """Until a run is scored, any earlier one stays."""
    best = groups[0].best
    if best.state != "scored" or not best.folder.model_file.exists():
        return []
    # It names no requirements, or MLflow would look for voxmill on a registry.
    flavour = {"loader_module": "voxmill.pyfunc", "data": "data", "python_version": platform.python_version()}
    # MLflow passes on only those keys of `model_config` that are listed here.
    configurable = {"config": {"trust_code": False}}
    described: dict[str, Any] = {
        "flavors": {"python_function": flavour | configurable},
        "metadata": {"run": best.run.name, "scores": best.scores},
    }
    if parameters := PARAMETERS.get(best.run.settings.task.data):
        described["signature"] = {"inputs": None, "outputs": None, "params": json.dumps(parameters)}
    remove_partials(paths.model)
    with scratch_path_for(paths.model) as draft:
        data = RunFolder(draft / "data")
        data.path.mkdir(parents=True)
        shutil.copyfile(best.folder.model_file, data.model_file)
        if best.folder.code.is_dir():
            shutil.copytree(best.folder.code, data.code, ignore=shutil.ignore_patterns("__pycache__"))
        (draft / "MLmodel").write_text(yaml.safe_dump(described, allow_unicode=True), encoding="utf-8")
        paths.model_delivery.deliver({draft: paths.model}, is_unit=lambda folder: folder == data.code)
    return [paths.model]
