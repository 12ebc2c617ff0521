import re
import sys

import numpy as np
import pytest
from projects import write_h5

import voxmill.tasks
from voxmill.images.phantom import tissue
from voxmill.pipeline.folders import RunFolder
from voxmill.project import ROOT


@pytest.fixture
def cores(tmp_path, monkeypatch):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "cores.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/new-task.md").read_text(), re.S)[0]
    )
    monkeypatch.setattr(voxmill.tasks, "__path__", [*voxmill.tasks.__path__, str(folder)])
    yield
    sys.modules.pop("voxmill.tasks.cores", None)


@pytest.mark.parametrize("blocks", [None, [32, 48]])
def test_the_manuals_task_learns_and_is_reported(project, cores, blocks):
    for seed, name in enumerate(["train", "test"]):
        labels = tissue((64, 120), seed)[1]
        write_h5(project.folder / f"{name}.h5", raw=np.random.default_rng(seed).normal(labels != 0, 0.2))
        write_h5(project.folder / f"{name}-labels.h5", labels=labels)
    training = {"iterations": 100, "validate_every": 50, "checkpoint_every": 100, "warmup": 5}
    augment = {"rotate": 180, "scale": 0, "elastic": False, "gamma": 0, "noise": 0, "blur": 0}
    training |= {"optimizer": {"lr": 0.02}, "augment": augment}
    project.change(task=None).change(task={"kind": "cores"}, training=training, prediction={"segment_block": blocks})
    project.run_stages()
    assert RunFolder(project.run).scores()["unseen/ap50"] > 0.7
    assert (project.results / "tiny/report.html").exists()
    assert not project.change(task={"threshold": 0.45}).run_stages()["train"]
