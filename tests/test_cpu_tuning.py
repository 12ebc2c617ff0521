"""However torch is started, its OpenMP spins only briefly. `OMP_DISPLAY_ENV` makes OpenMP itself say how long."""

import os
import re
import shlex
import sys

import pytest
from projects import call

from voxmill import cpu_tuning
from voxmill.pipeline import warm_client, warm_start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")


@pytest.fixture(autouse=True)
def fresh_environment(monkeypatch):
    for name in cpu_tuning.WAIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")


def spin_counts(text):
    return [int(count) for count in re.findall(r"GOMP_SPINCOUNT = '(\d+)'", text)]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_a_job_and_the_ranks_that_it_starts(project, devices):
    project.change(training={"devices": devices}).run_all_before_training()
    # Jobs in this process have set the variables, which the trainer would inherit.
    for name in cpu_tuning.WAIT_VARIABLES:
        os.environ.pop(name, None)
    assert project.trainer().wait() == 0
    counts = spin_counts(project.said)
    assert set(counts) == {1000}
    assert len(counts) >= (3 if devices == 2 else 1)


def test_in_a_warm_start(tmp_path, capfd):
    (tmp_path / "job.py").write_text(warm_client.JOB_SIGN.decode())
    with warm_start.serving(sys.executable) as python:
        call([*shlex.split(python), "job.py"], tmp_path)
    assert set(spin_counts(capfd.readouterr().err)) == {1000}


def test_in_the_predict_command(tmp_path):
    code = "from voxmill.cli import main; main(['predict', 'absent', 'in.h5', 'out.zarr'])"
    assert set(spin_counts(call([sys.executable, "-c", code], tmp_path, check=False).stdout)) == {1000}


@pytest.mark.parametrize(("name", "value"), [("OMP_WAIT_POLICY", "active"), ("GOMP_SPINCOUNT", "77")])
def test_a_users_own_setting_stands(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    before = dict(os.environ)
    cpu_tuning.tune_for_cpu()
    assert [os.environ.get(name) for name in cpu_tuning.WAIT_VARIABLES] == list(
        map(before.get, cpu_tuning.WAIT_VARIABLES)
    )


@pytest.mark.parametrize(
    ("mode", "asked"), [("always [madvise] never", "1"), ("always madvise [never]", None), (None, None)]
)
def test_huge_pages_are_asked_for_only_where_they_are_given_on_request(monkeypatch, tmp_path, mode, asked):
    monkeypatch.setattr(cpu_tuning, "HUGE_PAGES_MODE", tmp_path / "enabled")
    monkeypatch.setattr(os, "environ", {})
    if mode:
        cpu_tuning.HUGE_PAGES_MODE.write_text(mode)
    cpu_tuning.tune_for_cpu()
    assert os.environ.get("THP_MEM_ALLOC_ENABLE") == asked
