"""The device's half of prediction, on the CPU and on the simulated CUDA device."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulated_cuda as simulation
import torch
from torch import nn

from voxmill.errors import UserError
from voxmill.models.binding import BoundModel
from voxmill.models.receptive_field import TooLarge
from voxmill.training.inference import BlockInference, Mirrors
from voxmill.volumes.box import Box

RAW = np.random.default_rng(0).integers(0, 2**16, (2, 6, 7), np.uint16)
KEPT = Box((1, 2), (5, 6))
MEAN = [30000, 7]
STD = [20000, 0]


class RunningMean(nn.Module):
    """It tells left from right, and spoils its input."""

    def forward(self, raw):
        return raw.cumsum_(-1) / 7


def inference(device, model=None):
    network = BoundModel(model or RunningMean(), {}, [], None)
    return BlockInference(network, torch.tanh, (1, 1), MEAN, STD, torch.device(device))


def reference(raw):
    normalised = np.stack([(raw[0] - 30000.0) / 20000, raw[1] - 7.0])
    return np.tanh(normalised.cumsum(-1) / 7)


@pytest.fixture
def gpu():
    with simulation.simulated_cuda() as gpu:
        yield gpu


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_block_is_normalised_predicted_and_cropped(gpu, device):
    prediction = inference(device).predict({"raw": RAW}, KEPT)
    assert prediction.dtype == np.float32
    np.testing.assert_allclose(prediction, reference(RAW)[KEPT.index], atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_mirrors_are_averaged_where_they_say_something(gpu, device):
    def without_the_first_rows(prediction, mirrored):
        prediction[:, :3] = torch.nan
        return prediction

    prediction = inference(device).predict({"raw": RAW}, KEPT, Mirrors([(False, True)], without_the_first_rows))
    expected = reference(RAW)
    expected[:, 3:] = (expected + reference(RAW[..., ::-1])[..., ::-1])[:, 3:] / 2
    np.testing.assert_allclose(prediction, expected[KEPT.index], atol=1e-6)


def test_the_host_waits_once_for_a_block_with_all_its_mirrors(gpu):
    on_gpu = inference("cuda")
    gpu.reset_counts()
    on_gpu.predict({"raw": RAW}, KEPT, Mirrors([(False, True), (True, True)], lambda prediction, mirrored: prediction))
    assert gpu.waits.total() == 1
    assert on_gpu.usage.lap().passes == 3


def test_a_block_is_queued_while_another_is_downloaded(gpu, monkeypatch):
    """Neither download ends before both have begun, so a lock around them would break the barrier."""
    on_gpu = inference("cuda")
    both_downloading = threading.Barrier(2, timeout=60)
    synchronize = simulation.Event.synchronize

    def once_both_wait(event):
        both_downloading.wait()
        synchronize(event)

    monkeypatch.setattr(simulation.Event, "synchronize", once_both_wait)
    blocks = [RAW, RAW[:, ::-1]]
    with ThreadPoolExecutor(2) as pool:
        predictions = list(pool.map(lambda raw: on_gpu.predict({"raw": raw}, KEPT), blocks))
    np.testing.assert_allclose(predictions, [reference(raw)[KEPT.index] for raw in blocks], atol=1e-6)
    lap = on_gpu.usage.lap()
    assert 0 < lap.idle < lap.seconds


@pytest.mark.parametrize("largest_tensor", [RAW.nbytes - 1, RAW.nbytes], ids=["upload", "float32"])
def test_a_block_that_does_not_fit_is_too_large(gpu, largest_tensor):
    gpu.largest_tensor = largest_tensor
    with pytest.raises(TooLarge):
        inference("cuda").predict({"raw": RAW}, KEPT)


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", TooLarge),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", TooLarge),
        ("GET was unable to find an engine to execute this computation", TooLarge),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", UserError),
    ],
)
def test_so_is_one_that_cudnn_cannot_allocate_for(message, error):
    class Failing(nn.Module):
        def forward(self, raw):
            raise RuntimeError(message)

    with pytest.raises(error):
        inference("cpu", Failing()).predict({"raw": RAW}, KEPT)


def test_it_is_imported_without_the_packages_for_configs_and_files():
    absent = ["h5py", "numba", "pandas", "pydantic", "scipy", "yaml", "zarr"]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import voxmill.training.inference"
    subprocess.run([sys.executable, "-c", code], check=True)
