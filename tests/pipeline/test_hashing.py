"""Different inputs are never taken for one."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.io.readers import ArrayLocation
from voxmill.pipeline.hashing import HashCache, digest, file_stamp

MODEL = """
import os, sys, torch
from pathlib import Path
{addition}
from blocks import WIDTH

def Net(in_channels, out_channels):
    return torch.nn.Sequential(torch.nn.Conv2d(in_channels, WIDTH, 1), torch.nn.Conv2d(WIDTH, out_channels, 1))
"""


def sparse_volume(file, value, voxels=np.s_[400:420]):
    """Of more than 4 GiB, with zeros at both ends, and a time in whole seconds as archives keep it."""
    volume = np.lib.format.open_memmap(file, "w+", np.uint8, (1050, 2048, 2048))
    volume[voxels] = value
    del volume
    os.utime(file, (10**9, 10**9))
    return file


def identities_of(files, results):
    hashes, found = HashCache(results / ".state/identities.json"), []
    for file in files:
        with ArrayLocation((file,)).open() as stored:
            found.append(hashes.of(stored))
    hashes.save()
    return found


@pytest.fixture
def volumes(tmp_path):
    files = [sparse_volume(tmp_path / f"{value}.npy", value, np.s_[400:405]) for value in (1, 2)]
    yield files
    for file in files:
        file.unlink()


def test_large_volumes_of_one_size_and_time_are_told_apart(volumes, tmp_path):
    one, other = identities_of(volumes, tmp_path / "results")
    assert one != other
    assert identities_of([volumes[0].rename(volumes[1])], tmp_path / "elsewhere") == [one]
    volumes[0].touch()


def test_large_files_of_events_with_the_same_ends_are_told_apart(volumes, tmp_path):
    for file, value in zip(volumes, b"12"):
        with file.open("wb") as opened:
            opened.seek(40 * 2**20)
            opened.write(bytes([value]) * 4 * 2**20)
            opened.truncate(80 * 2**20)
        os.utime(file, (10**9, 10**9))
    assert len(set(map(HashCache(tmp_path / ".state/identities.json").of_one_among_many, volumes))) == 2


def test_volumes_that_differ_between_the_samples_are_refused_until_one_is_touched(tmp_path):
    files = [sparse_volume(tmp_path / f"{value}.npy", value, np.s_[1, 0, 0]) for value in (1, 2)]
    with pytest.raises(UserError, match=r"1\.npy and .*2\.npy differ.*`touch`"):
        identities_of(files, tmp_path / "results")
    files[1].touch()
    assert len(set(identities_of(files, tmp_path / "results"))) == 2


@pytest.mark.parametrize("planned", [1, 2])
def test_a_volume_keeps_its_former_identity_only_if_that_was_its_alone(volumes, tmp_path, planned):
    former = digest("", file_stamp([volumes[0]]))
    plan = tmp_path / "results/old/.state/plans/plan.json"
    plan.parent.mkdir(parents=True)
    plan.write_text(json.dumps([{"identity": former, "origin": {"files": [str(file)]}} for file in volumes[:planned]]))
    found = identities_of(volumes, tmp_path / "results")
    assert [identity == former for identity in found] == [planned == 1, False]
    plan.unlink()
    assert identities_of(volumes[::-1], tmp_path / "results") == found[::-1]


@pytest.fixture
def with_helper(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lib").mkdir()
    Path("lib/blocks.py").write_text("WIDTH = 4")

    def write(addition):
        Path("nets.py").write_text(MODEL.format(addition=addition))
        return project.change(model=None).change(model={"kind": "nets.py:Net"})

    return write


@pytest.mark.parametrize(
    "addition",
    [
        "sys.path.append('lib')",
        "sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), 'lib'))",
        "HERE = Path(__file__).resolve().parent\nsys.path.insert(0, str(HERE / 'lib'))",
        "sys.path += [f'{Path(__file__).parents[0]}/lib']",
        "sys.path = [os.getcwd() + '/lib'] + sys.path",
        "import site\nsite.addsitedir('lib')",
        "# It is on PYTHONPATH.",
    ],
)
def test_an_edit_of_a_helper_on_the_search_path_is_a_new_run(with_helper, addition, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "lib" * addition.startswith("#"))
    project = with_helper(addition)
    before = project.plan().runs.keys()
    Path("lib/blocks.py").write_text("WIDTH = 16")
    assert project.plan().runs.keys() != before


def test_a_run_uses_its_own_copy_of_such_a_helper(with_helper):
    project = with_helper("sys.path.insert(0, 'lib')")
    project.run_stages(until="tune")
    Path("lib/blocks.py").write_text("WIDTH = 16")
    shutil.copytree(project.run, "copy")
    main(["predict", "copy", "test.h5/raw", "out.zarr", "--trust-code"])
    assert Path(sys.modules["blocks"].__file__).samefile("copy/code/blocks.py")


def test_a_search_path_that_cannot_be_read_is_refused(with_helper, monkeypatch):
    monkeypatch.delitem(sys.modules, "blocks", raising=False)
    monkeypatch.setattr("voxmill.pipeline.user_code._imported_from", [])
    said = with_helper("for folder in os.listdir():\n    sys.path.append(folder)").refusal()
    assert "line 5 adds to sys.path" in said
    assert "blocks cannot be found" in said
