"""Choosing and claiming a device. The locks are real; what torch says of the cards is made up, so none is needed."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from voxmill import gpus
from voxmill.errors import UserError
from voxmill.training import devices
from voxmill.training.devices import claimed_devices, unclaimed_device

OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be late."
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Give the machine a card for each argument: `None` for one that works, or else the error of its kernels."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(gpus, "DRIVER_FILE", tmp_path)
    monkeypatch.setattr(gpus, "probe_in_subprocess", gpus.probe)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "LSB_JOBID"):
        monkeypatch.delenv(name, raising=False)

    def install(*errors):
        def ones(*shape, device):
            if errors[device.index]:
                raise RuntimeError(errors[device.index])
            return torch.full(shape, 1.0)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"ab{index}"))

    return install


@pytest.fixture
def said(caplog, monkeypatch):
    """The messages of `devices`, wherever an earlier job in this process has sent voxmill's."""
    monkeypatch.setattr(devices.log, "handlers", [caplog.handler])
    return caplog


@pytest.fixture
def never_waiting(monkeypatch):
    monkeypatch.setattr(devices.time, "sleep", lambda seconds: pytest.fail("it waits"))


def claim(wanted, count=1):
    with claimed_devices(wanted, count) as names:
        return names


def test_jobs_on_one_machine_get_different_gpus(cards, never_waiting):
    cards(None, None, None, None)
    with claimed_devices("cuda:1", 1) as named, claimed_devices("auto", 2) as pair:
        assert (named, pair) == (["cuda:1"], ["cuda:0", "cuda:2"])
        assert claim("cuda:1") == named
        with pytest.raises(pytest.fail.Exception, match="it waits"):
            claim("cuda", 2)
        assert claim("cuda") == ["cuda:3"]
    with pytest.raises(UserError, match="up to cuda:4, and torch sees only 4"):
        claim("cuda:3", 2)


def test_a_card_has_one_lock_by_its_number_and_by_its_uuid(cards, never_waiting, monkeypatch):
    cards(None)
    with claimed_devices("auto", 1):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab0")
        with pytest.raises(pytest.fail.Exception, match="it waits"):
            claim("auto")


def test_auto_leaves_an_old_card_for_the_cpu_and_says_why(cards, said):
    cards(OLD_CARD)
    assert (claim("auto"), unclaimed_device()) == (["cpu"], torch.device("cpu"))
    assert "cuda:0 (CUDA error: no kernel image is available for execution on the device), so this runs on" in said.text
    for wanted in ("cuda", "cuda:0"):
        with pytest.raises(UserError, match=r"training.device: torch \S+ cannot run on cuda:0 .* Write `auto`"):
            claim(wanted)


def test_auto_leaves_an_old_driver_for_the_cpu_and_says_why(cards, said, monkeypatch):
    cards(None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(OLD_DRIVER, stacklevel=1)))
    assert claim("auto") == ["cpu"]
    assert "too old (found version 12040)), so this runs on the CPU" in said.text


def test_an_old_card_is_passed_over_for_a_usable_one(cards):
    cards(OLD_CARD, None, None)
    assert (claim("auto"), claim("cuda", 2)) == (["cuda:1"], ["cuda:1", "cuda:2"])
    assert unclaimed_device() == torch.device("cuda:1")
    with pytest.raises(UserError, match=r"training.devices: .* cuda:0 .* too few"):
        claim("auto", 3)


def test_a_full_card_is_not_left_for_the_cpu(cards):
    cards("CUDA error: out of memory")
    assert claim("auto") == ["cuda:0"]


@pytest.mark.parametrize("variables", [{"SLURM_STEP_GPUS": "0"}, {"LSB_JOBID": "7", "CUDA_VISIBLE_DEVICES": "0"}])
def test_a_job_that_was_given_a_gpu_does_not_take_the_cpu(cards, monkeypatch, variables):
    cards(OLD_CARD)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"gave this job a GPU, but torch .* cannot run on cuda:0"):
        claim("auto")
    assert claim("cpu") == ["cpu"]


def test_auto_says_that_it_falls_back(project, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.change(training={"device": "auto"}).train()
    assert "no CUDA GPU, so this runs on the CPU" in capsys.readouterr().err
