"""The simulated device refuses and counts what a real one would, and otherwise gives the CPU's values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from simulated_cuda import simulated_cuda
from torch.nn.functional import affine_grid, grid_sample
from torch.utils.data import DataLoader


@pytest.fixture
def gpu():
    with simulated_cuda() as gpu:
        yield gpu


def test_it_is_there_only_within_its_block():
    was_available = torch.cuda.is_available()
    with simulated_cuda():
        assert torch.cuda.is_available()
        assert (torch.ones(1, device="cuda:0") + 1).item() == 2
    assert torch.cuda.is_available() == was_available


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda values: values + torch.ones(3), "same device"),
        (lambda values: torch.cat([values, torch.ones(3)]), "same device"),
        (lambda values: torch.ones(3)[values.long()], "same device"),
        (lambda values: torch.zeros(()).add_(values.sum()), "same device"),
        (lambda values: torch._foreach_add_([values], [torch.ones(3)]), "same device"),
        (lambda values: torch.nn.Linear(3, 1)(values), "same device"),
        (lambda values: torch.randn(3, device="cuda", generator=torch.Generator()), "generator"),
        (lambda values: torch.randn(3, generator=torch.Generator("cuda")), "generator"),
        (lambda values: values.numpy(), "to numpy"),
        (np.asarray, "to numpy"),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device="cuda"))


def augmented(device):
    generator = torch.Generator(device).manual_seed(1)
    volume = torch.randn(2, 1, 4, 5, 6, device=device, generator=generator)
    matrices = torch.as_tensor(np.eye(3, 4, dtype=np.float32) * 0.9, device=device).expand(2, 3, 4)
    volume = grid_sample(volume, affine_grid(matrices, volume.shape, align_corners=False), align_corners=False)
    volume = volume.flip(2, 4)[[1, 0]][:, :, torch.arange(3, device=device)] * torch.tensor(2.0)
    volume[volume < 0] = 0.25
    volume[0, :, 1] = 3
    volume[1, 0, [0, 2]] = volume.new_tensor([1, 2, 3, 4, 5, 6])
    torch._foreach_mul_([volume], 3)
    return volume.squeeze_(1).cpu()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_its_values_are_those_of_the_cpu_also_in_other_threads(mode):
    expected = augmented("cpu")
    with simulated_cuda(), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(mode()(augmented), "cuda").result(), expected)


def test_a_module_keeps_its_parameters_and_follows_autocast(gpu):
    layer = torch.nn.Conv2d(1, 2, 3)
    weight = layer.weight
    with torch.autocast("cuda", torch.bfloat16):
        output = layer.to("cuda")(torch.ones(1, 1, 3, 3).cuda())
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert weight.grad.is_cuda
    assert weight.grad.flatten().tolist() == [1] * 18


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(gpu, workers):
    loader = DataLoader(np.arange(4), batch_size=2, num_workers=workers, pin_memory=True)
    assert [batch.to("cuda", non_blocking=True).tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_stream_must_wait_for_the_one_that_wrote(gpu):
    values = torch.ones(3, device="cuda")
    other = torch.cuda.Stream()
    with torch.cuda.stream(other), pytest.raises(RuntimeError, match="without waiting"):
        values.sum()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        assert values.sum().item() == 3


def test_a_download_arrives_only_when_the_host_has_waited_for_it(gpu):
    too_early = torch.cuda.current_stream().record_event()
    copy = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    too_early.synchronize()
    assert copy.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert copy.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("work", "operators", "waits"),
    [
        (lambda image: image.view(-1)[1:].unsqueeze(0), 0, 0),
        (lambda image: (image + 1).sum().item(), 2, 1),
        (lambda image: image[image > 0], 2, 1),
        (lambda image: image.cpu(), 1, 1),
        (lambda image: image.to("cpu", non_blocking=True), 1, 0),
        (lambda image: torch.tensor([1.0], device="cuda"), 1, 1),
        (lambda image: torch._foreach_add([image] * 5, [image] * 5), 1, 0),
        (lambda image: torch._foreach_add([image] * 5, [image.mT] * 5), 5, 0),
        (lambda image: torch._foreach_neg([image[..., ::2]] * 5), 5, 0),
        (lambda image: torch._foreach_neg([image, image, image.double()]), 1 + 3, 0),
        (torch.linalg.qr, 2, 0),
    ],
)
def test_it_counts_operators_and_waits(gpu, work, operators, waits):
    image = torch.ones(2, 3, 3, device="cuda")
    gpu.reset_counts()
    work(image)
    assert (gpu.operators["test_simulated_cuda.py"], gpu.waits.total()) == (operators, waits)


def test_it_runs_out_of_memory_above_its_limit(gpu):
    gpu.largest_tensor = 400
    values = torch.ones(100, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        values.double()
