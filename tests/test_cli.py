import shutil

import numpy as np
import pytest
from projects import write_h5

from voxmill.cli import main
from voxmill.pipeline.folders import Paths
from voxmill.session import lock_experiment


def test_check_lists_datasets_and_runs_and_writes_nothing(project, capsys):
    project.change(sweep={"grid": {"model.width": [2, 4]}})
    main(["check", "experiment.yaml"])
    said = capsys.readouterr().out
    assert "cells (train): 45×64 voxels (yx) of 4×4 (no unit), 1 channel" in said
    assert "labels: train-labels.h5/labels" in said
    assert "(to train): 6 iterations, model.width: 2" in said
    assert "2 configure, 1 targets, 2 train" in said
    assert not project.results.exists()


def test_check_leaves_with_the_message_alone(project):
    project.change(model={"widht": 2})
    with pytest.raises(SystemExit, match=r'^experiment\.yaml: model\.widht: unknown key\. Did you mean "width"\?$'):
        main(["check", "experiment.yaml"])


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="exists, and nothing was written"):
        main(["init", str(tmp_path)])
    assert (tmp_path / "config/config.yaml").read_text() == "mine"
    assert not (tmp_path / "Snakefile").exists()


@pytest.mark.parametrize(
    ("attributes", "dataset", "note"),
    [
        ({}, {}, "no voxel size was found"),
        ({"element_size_um": [1, 0.2, 0.2]}, {"voxel_size": [0.2, 0.2, 1]}, "0.2×0.2×1 overrules the file's 1×0.2×0.2"),
    ],
)
def test_check_says_what_it_assumed_or_overruled(project, capsys, attributes, dataset, note):
    write_h5("stack.h5", attributes, values=np.ones((9, 20, 20)))
    project.change(datasets=None, training=None).change(
        datasets={"a": {"raw": "stack.h5", "labels": "stack.h5"} | dataset}
    )
    main(["check", "experiment.yaml"])
    assert note in capsys.readouterr().out


def test_clean_removes_only_what_no_experiment_uses(project, capsys):
    def shared():
        return {*project.results.glob("data/*"), *project.results.glob("targets/*")}

    project.change(name="other").run_stages(until="targets")
    kept = shared() | {project.results / "data/mine.zarr"}
    (project.results / "data/mine.zarr").mkdir()
    project.change(name="tiny", task={"shrink": 1}).run_stages(until="targets")
    unused = shared() - kept
    shutil.rmtree(project.results / "tiny/.state/plans")
    project.change(task={"shrink": 2}).run_stages(until="targets")
    everything = shared()

    main(["clean", "experiment.yaml"])
    assert {project.folder / line.split()[-1] for line in capsys.readouterr().out.splitlines()[:-1]} == unused
    with lock_experiment(Paths(project.results, "other")), pytest.raises(SystemExit, match="other is in use"):
        main(["clean", "experiment.yaml", "--remove"])
    assert shared() == everything
    main(["clean", "experiment.yaml", "--remove"])
    assert (shared(), len(unused)) == (everything - unused, 3)
