"""A training that does not fit its GPU says what to write, and that works.

The GPU is a limit on the bytes that a pass of the real network holds for its gradients.
"""

import re

import pytest
import torch
import yaml

from voxmill.gpus import is_out_of_memory
from voxmill.models.event_network import EventNetwork
from voxmill.models.unet import UNet
from voxmill.training import out_of_memory

CUDNN = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def limit_memory(monkeypatch, network, mib):
    forward = network.forward

    def limited(self, *inputs):
        weights = {parameter.data_ptr() for parameter in self.parameters()}
        held = {}

        def hold(tensor):
            if tensor.data_ptr() not in weights:
                held[tensor.data_ptr()] = tensor.nbytes
            if sum(held.values()) > mib * 2**20:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor):
            return forward(self, *inputs)

    limited.__wrapped__ = forward
    monkeypatch.setattr(network, "forward", limited)
    monkeypatch.setattr(out_of_memory, "available_mib", lambda device: mib)


def advice(said):
    return yaml.safe_load(re.search(r"write `(training: .*)`", said)[1])


def follow(project, settings):
    project.change(**settings).train()
    (run,) = project.plan().runs
    assert project.plan().paths.run(run).record().state == "trained"


@pytest.mark.parametrize(
    ("training", "mib", "names"),
    [
        ({"patch": None}, 2, {"budget_mib"}),
        ({"patch": None, "preset": "gpu", "precision": "fp32"}, 2, {"budget_mib"}),
        ({"patch": None, "batch_size": 8}, 2, {"budget_mib"}),
        ({"patch": [32, 32], "batch_size": 16}, 2, {"batch_size", "accumulate"}),
        ({"patch": [40, 64]}, 0.4, {"patch", "batch_size", "accumulate"}),
    ],
)
def test_the_advice_for_images_fits_at_once(project, monkeypatch, capsys, training, mib, names):
    limit_memory(monkeypatch, UNet, mib)
    said = project.change(training=training | {"iterations": 1}).failure(capsys)
    assert advice(said)["training"].keys() == names
    assert "Earlier steps" not in said
    follow(project, advice(said))


def test_the_advice_for_events_fits_at_once(events, monkeypatch, capsys):
    limit_memory(monkeypatch, EventNetwork, 0.1)
    said = events.change(training={"batch_size": 64}).failure(capsys)
    assert advice(said)["training"]["batch_size"] == 64
    follow(events, advice(said))


def fail_in_passes(monkeypatch, error, works):
    """Let only that many passes with gradients succeed. With -1, the trial pass fails too."""
    forward = UNet.forward
    passes = []

    def failing(self, raw):
        if torch.is_grad_enabled():
            passes.append(raw)
        if len(passes) > works:
            raise error
        return forward(self, raw)

    failing.__wrapped__ = forward
    monkeypatch.setattr(UNet, "forward", failing)


@pytest.mark.parametrize("message", [CUDNN, CUBLAS])
def test_a_library_that_fails_to_allocate_in_the_trial_pass_gets_advice_too(project, monkeypatch, capsys, message):
    fail_in_passes(monkeypatch, RuntimeError(message), works=-1)
    assert advice(project.failure(capsys)) == {"training": {"batch_size": 2, "accumulate": 2}}


def test_the_first_step_may_fail_after_the_trial_passes(project, monkeypatch, capsys):
    fail_in_passes(monkeypatch, torch.OutOfMemoryError("CUDA out of memory."), works=1)
    said = project.failure(capsys)
    assert (project.record["state"], "Earlier steps" in said) == ("failed", False)
    assert advice(said) == {"training": {"batch_size": 2, "accumulate": 2}}


def test_a_later_step_points_to_other_programs_and_keeps_its_progress(project, monkeypatch, capsys):
    fail_in_passes(monkeypatch, torch.OutOfMemoryError("CUDA out of memory."), works=3)
    assert "Earlier steps fitted" in project.failure(capsys)
    assert project.checkpoints == [len(project.history)]
    assert "ran out of memory" in project.record["reason"]


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    assert not is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"))
