"""A model file, and a block's outcome, are data."""

import pickle
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.pipeline.blockwise import BlockResults
from voxmill.volumes.box import Box


def plant(file):
    """Make a model call a harmless function, whose effect shows."""
    saved = torch.load(file, weights_only=True)
    saved["import"] = "os:mkdir"
    saved["model"] |= {"kind": "os.mkdir", "args": {"path": "made"}}
    torch.save(saved, file)


def test_a_model_calls_nothing_unless_it_is_trusted(finished):
    plant(finished.run / "model.pt")
    with pytest.raises(
        SystemExit, match=r"would run code: 'os:mkdir' with the arguments {'path': 'made'}.*--trust-code"
    ):
        main(["predict", str(finished.run), "test.h5/raw", "out.zarr"])
    assert not Path("made").exists()


def test_a_model_for_events_calls_nothing_either(events):
    plant(events.train().run / "model.pt")
    with pytest.raises(SystemExit, match="would run code"):
        main(["predict", str(events.run), "front/test.h5", "out.csv", "--array", "cube", "cube/test.h5"])
    assert not Path("made").exists()


def test_within_an_experiment_the_config_says_what_is_called(project):
    plant(project.train().run / "model.pt")
    project.run_stages(until="predict")
    assert not Path("made").exists()


def test_an_own_model_runs_once_it_is_trusted(project, monkeypatch):
    project.with_own_code("Plain").run_stages(until="tune")
    command = ["predict", str(project.run), "test.h5/raw", "out.zarr", "--overwrite"]
    with pytest.raises(SystemExit, match=r"'nets:Plain'.*\['nets.py'\]"):
        main(command)
    main([*command, "--trust-code"])
    monkeypatch.setenv("VOXMILL_TRUST_CODE", "1")
    main(command)
    assert Path("out.zarr/segmentation").is_dir()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_an_outcome_calls_nothing(tmp_path):
    made = tmp_path / "made"
    (tmp_path / "0").write_bytes(zlib.compress(pickle.dumps(MakesAFolder(made))))
    with zipfile.ZipFile(tmp_path / "1", "w") as archive:
        archive.writestr("outcome.json", f'["os:mkdir", ["{made}"]]')
    for number in range(2):
        with pytest.raises(UserError, match="damaged"):
            BlockResults(tmp_path, 2)[number]
    assert not made.exists()


def test_an_outcome_comes_back_with_its_types(tmp_path):
    outcome = [None, True, 2**70, -0.1, float("inf"), "list", ("list", []), {1.5}, {(1, 2): Counter({0.5: 3})}]
    outcome += [Box((0, 1), (2, 3)), np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True)]
    outcome += [np.zeros((0, 2), np.int32), np.arange(6.0).reshape(2, 3).T]
    outcomes = BlockResults(tmp_path, 1)
    outcomes.keep(0, outcome)
    assert repr(outcomes[0]) == repr(outcome)
