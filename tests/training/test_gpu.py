"""The GPU's path. Each test also runs on the CPU where it can, so that it is known to work where there is no GPU.

With only pytest, torch, numpy, scipy and numba: PYTHONPATH=src pytest --noconftest tests/training/test_gpu.py
"""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from voxmill.losses import AffinityLoss
from voxmill.models.binding import Binding, BoundModel
from voxmill.models.levels import Levels
from voxmill.models.unet import UNet
from voxmill.sampling.batch import CLASS_WEIGHTS, TARGET_LEVELS, Batch
from voxmill.training import trainer as loop
from voxmill.training.callback import Callback, Diverged
from voxmill.training.copies import AsyncHostCopy, host_memory, to_device
from voxmill.training.dataloader import load_batches
from voxmill.training.distributed import ProcessGroup
from voxmill.training.expansion import batch_on_device
from voxmill.training.objective import Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep
from voxmill.training.soap import Soap

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CUDA = pytest.param("cuda", marks=ON_A_GPU)
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])


@pytest.fixture(autouse=True)
def running_ahead(monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_AHEAD", {"cpu": 600, "cuda": 600})


class Recorder(Callback):
    def __init__(self, steps, every=0):
        self.steps = steps
        self.every = every

    def needs_weights(self, step):
        return step.due(self.every)

    def on_step_end(self, step):
        self.steps.append(step)


def batches(count):
    for raw in np.random.default_rng(0).standard_normal((count, 2, 1, 8, 8, 8), np.float32):
        yield Batch({"raw": raw, "target": (raw > 0).astype(np.float32), "weight": np.ones_like(raw)}, [None] * 2)


def trainer(device, precision=None, optimizer=lambda weights: torch.optim.SGD(weights, 0.1)):
    torch.manual_seed(0)
    model = UNet(1, 1, 4, Levels.of((1, 1, 1), [[2, 2, 2]])).to(device)
    network, loss = BoundModel(model, {}, [], None), Binding("loss", AffinityLoss(1), {})
    objective = Objective(network, loss, torch.sigmoid, (1, 1, 1), torch.device(device), precision)
    scaler = torch.amp.GradScaler(device, enabled=False)
    return loop.Trainer(
        objective, OptimizerStep(optimizer(model.parameters()), LRSchedule("constant"), scaler, 1), ProcessGroup(), 0
    )


@on_each_device
def test_arrays_come_back_as_they_went(device):
    sent = [np.random.default_rng(n).integers(0, 2**64, 2**18, np.uint64) for n in range(8)]
    returning = [AsyncHostCopy(to_device({"ids": ids}, torch.device(device))["ids"] ^ 1) for ids in sent]
    for ids, back in zip(sent, returning):
        np.testing.assert_array_equal(back.wait().numpy().view(np.uint64), ids ^ np.uint64(1))


@on_each_device
@pytest.mark.parametrize(("precision", "error"), [(None, 2e-3), (torch.bfloat16, 5e-2)])
def test_the_losses_are_those_of_a_plain_loop_on_the_cpu(device, precision, error):
    ours, steps, expected = trainer(device, precision), [], []
    model = copy.deepcopy(ours.objective.model).cpu()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches(8):
        raw, target, _ = map(torch.from_numpy, batch.arrays.values())
        optimizer.zero_grad()
        (loss := torch.nn.functional.binary_cross_entropy_with_logits(model(raw), target)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    ours.fit(batches(8), 8, [Recorder(steps, every=3)])
    assert [step.scalars["loss"] for step in steps] == pytest.approx(expected, rel=error)
    assert [step.iteration for step in steps if not step.next_step_queued] == [1, 3, 6, 8]


@on_each_device
def test_a_divergence_is_told_of_its_own_step_and_leaves_no_weights_to_save(device):
    ours, given, steps = trainer(device), list(batches(8)), []
    given[3].arrays["raw"][:] = np.nan
    with pytest.raises(Diverged, match="iteration 4"):
        ours.fit(given, 8, [Recorder(steps)])
    assert (len(steps), ours.can_be_saved) == (3, False)


@on_each_device
def test_so_is_one_that_the_optimizer_stumbles_over(device):
    class Strict(torch.optim.SGD):
        def step(self):
            assert self.param_groups[0]["params"][0].grad.isfinite().all()

    given = list(batches(3))
    given[1].arrays["raw"][:] = np.nan
    with pytest.raises(Diverged, match="iteration 2"):
        trainer(device, optimizer=Strict).fit(given, 3, [])


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("optimizer", [Soap, lambda weights: torch.optim.AdamW(weights, fused=True)])
def test_a_step_does_not_wait_for_the_gpu(device, optimizer):
    ours, given = trainer(device, torch.bfloat16, optimizer), batches(25)
    ours.fit(given, 2, [])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(23):
            ours._queue_step(given, 25)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ours.iteration == 25


class CompactBatches:
    def __getitem__(self, iteration):
        rng = np.random.default_rng(iteration)
        arrays = {
            "gt": rng.integers(0, 2**16, (2, 64, 64), np.uint16),
            "target": rng.integers(-100, 100, (2, 3, 64, 64), np.int16),
            "weight": rng.random((2, 1, 64, 64)) < 0.8,
            TARGET_LEVELS: rng.uniform(1, 100, (2, 3)).astype(np.float32),
            CLASS_WEIGHTS: rng.random((2, 3, 2), np.float32),
        }
        return Batch(arrays, [None] * 2)


@on_each_device
def test_batches_from_workers_are_expanded_on_the_device(device):
    device = torch.device(device)
    allocate = partial(host_memory, device=device)
    for iteration, batch in enumerate(load_batches(CompactBatches(), range(12), 2, allocate)):
        tensors = {name: tensor.cpu().numpy() for name, tensor in batch_on_device(batch, device).items()}
        gt, target, known, levels, by_class = CompactBatches()[iteration].arrays.values()
        weight = known * np.where(target > 0, by_class[..., 1, None, None], by_class[..., 0, None, None])
        assert tensors.keys() == {"gt", "target", "weight"}
        np.testing.assert_array_equal(tensors["gt"], gt.astype(np.int64), strict=True)
        np.testing.assert_allclose(tensors["target"], target / levels[..., None, None], rtol=1e-6, strict=True)
        np.testing.assert_allclose(tensors["weight"], weight, rtol=1e-6, strict=True)
        if iteration and device.type == "cuda":
            assert torch.from_numpy(batch.arrays["target"]).is_pinned()


@pytest.mark.slow
def test_the_check_of_a_gpu_runs_as_far_as_it_can_with_only_four_packages(tmp_path):
    absent = "cachetools matplotlib mlflow pandas psutil pydantic pytest skimage snakemake threadpoolctl tqdm yaml zarr"
    # Python reads this as it starts, also in the parts' own processes.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({absent.split()})")
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/gpu_check.py"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}, check=True
    )
    said = (tmp_path / "gpu-check.md").read_text()
    assert (said.count("waiting for data"), said.count("halo"), said.count("not run, for want of")) == (4, 2, 2)
