"""Images of bright balls on a dark background, and experiments on them."""

from contextlib import chdir

import numpy as np
import pytest
import yaml
from projects import Project


def balls(shape=(64, 64), seed=0, step=16):
    """One ball of a random size and place in each cell of a grid. Returns float raw from 0 to 1, and the ids."""
    rng, places = np.random.default_rng(seed), np.indices(shape)
    grid = [-(-side // step) for side in shape]
    cell = np.ravel_multi_index(tuple(places // step), grid)
    centres = rng.uniform(0.4, 0.6, (len(shape), np.prod(grid))) * step
    radii = rng.uniform(0.22, 0.33, np.prod(grid)) * step
    inside = np.square(places % step - centres[:, cell]).sum(axis=0) < radii[cell] ** 2
    return (0.2 + 0.5 * inside + rng.normal(0, 0.03, shape)).astype(np.float32), (cell + 1) * inside


def experiment(folder, datasets, task="hot_distance", **settings):
    """Write a tiny experiment. Arrays in its datasets, and lists of them, become files and folders."""

    def saved(value, name):
        if isinstance(value, dict):
            return {key: saved(own, name if key == "path" else f"{name}-{key}") for key, own in value.items()}
        if isinstance(value, np.ndarray):
            np.save(folder / f"{name}.npy", value)
            return f"{name}.npy"
        if isinstance(value, list) and any(isinstance(own, np.ndarray) for own in value):
            (folder / name).mkdir(exist_ok=True)
            for number, own in enumerate(value):
                if own is not None:
                    np.save(folder / name / f"{number}.npy", own)
            return name
        return value

    config = {
        "name": "tiny",
        "datasets": {name: saved(dataset, name) for name, dataset in datasets.items()},
        "task": {"kind": task} if isinstance(task, str) else task,
        "model": {"width": 4, "depth": 2},
        "training": {"iterations": 4, "device": "cpu", "threads": 1, "budget_mib": 4},
    }
    project = Project(folder)
    project.config.write_text(yaml.safe_dump(config, sort_keys=False))
    return project.change(**settings)


def stop_before_training(project, capsys):
    """What the workflow says as it stops, which must be before any run has started."""
    with chdir(project.folder), pytest.raises(SystemExit) as left:
        project.run_stages()
    said = f"{capsys.readouterr().err}{left.value.code}"
    assert "Traceback" not in said
    assert not list(project.results.glob("*/runs/*/run.json"))
    return said
