"""Each way of taking a step, against plain torch."""

import pytest
import torch
from projects import Project

from voxmill.images import predict
from voxmill.io.store import open_image
from voxmill.training.precision import autocast
from voxmill.volumes.tiling import BLOCK, CHUNK


def weights(project, iteration):
    return torch.cat([value.flatten() for value in project.checkpoint(iteration)["model_state_dict"].values()])


def plain(project, **training):
    settings = {"batch_size": 4, "warmup": 0, "checkpoint_every": 1, "optimizer": {"kind": "sgd", "lr": 0.5}}
    return project.with_own_code("Plain").change(training=settings | training).train()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return plain(Project.create(tmp_path_factory.mktemp("reference")))


def test_accumulating_takes_the_step_of_the_whole_batch(project, reference):
    plain(project, accumulate=4)
    torch.testing.assert_close(weights(project, 6), weights(reference, 6))
    assert [row["loss"] for row in project.history] == pytest.approx([row["loss"] for row in reference.history])


def test_the_logged_norm_is_that_of_the_step_and_clipping_bounds_it(project, reference):
    step = (weights(reference, 3) - weights(reference, 2)).norm().item()
    assert step == pytest.approx(0.5 * reference.history[2]["gradient_norm"], rel=1e-4)
    plain(project, clip=0.01)
    assert step > (weights(project, 3) - weights(project, 2)).norm().item() == pytest.approx(0.5 * 0.01, rel=1e-3)


@pytest.mark.parametrize(("precision", "error"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_mixed_precision_comes_close(project, reference, precision, error):
    plain(project, precision=precision)
    assert 0 < (weights(project, 6) - weights(reference, 6)).abs().max() < error


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        ({"kind": "step", "every": 2}, lambda s, o: s.StepLR(o, 2, 0.1)),
        ({"kind": "step", "at": [1, 4], "factor": 0.5}, lambda s, o: s.MultiStepLR(o, [1, 4], 0.5)),
        ({"kind": "exponential", "every": 2, "factor": 0.25}, lambda s, o: s.ExponentialLR(o, 0.5)),
        ("cosine", lambda s, o: s.CosineAnnealingLR(o, 7)),
    ],
)
def test_schedules_match_torchs(project, schedule, peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler, rates = peer(torch.optim.lr_scheduler, optimizer), []
    for _ in range(7):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    # The cosine leaves out its peak, which is where a warm-up ends.
    expected = rates[1:] if schedule == "cosine" else rates[:-1]
    assert [row["learning_rate"] for row in plain(project, schedule=schedule).history] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["RMSprop", "LBFGS", "torch.optim.Adagrad"])
def test_any_torch_optimizer_learns_and_resumes(project, kind):
    # Without a line search, rounding decides whether L-BFGS overshoots.
    searching = {"args": {"max_iter": 3, "line_search_fn": "strong_wolfe"}}
    optimizer = {"kind": kind, "lr": 0.05} | (searching if kind == "LBFGS" else {})
    plain(project, optimizer=optimizer, iterations=10).change(training={"iterations": 20}).train()
    assert project.history[-1]["validation_loss"] < project.history[1]["validation_loss"]


def test_a_factory_gets_the_model_and_its_groups_keep_their_ratio(project):
    optimizer = {"kind": "nets.two_rates", "lr": 0.2, "args": {"slow": 0.1}}
    project.with_own_code().change(training={"optimizer": optimizer, "warmup": 12}).train()
    assert [group["lr"] for group in project.checkpoint(6)["optimizer_state_dict"]["param_groups"]] == pytest.approx(
        [0.01, 0.1]
    )


@pytest.mark.parametrize(("sections", "kernel"), [(1, 3), (2, 3), (3, 3), (2, 5), (4, 5), (5, 5)])
def test_gradients_in_bf16_are_right_for_thin_volumes(sections, kernel):
    torch.manual_seed(0)
    layer, volume = torch.nn.Conv3d(32, 32, kernel, padding=kernel // 2), torch.randn(2, 32, sections, 4, 4)
    (exact,) = torch.autograd.grad(layer(volume).square().mean(), layer.weight)
    with autocast(torch.device("cpu"), torch.bfloat16):
        output = layer(volume)
    (found,) = torch.autograd.grad(output.float().square().mean(), layer.weight)
    assert (found - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_blocks_in_flight_and_in_bf16_come_close_to_one_in_float32(project, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setitem(BLOCK, "yx", (16, 32))
    monkeypatch.setitem(CHUNK, "yx", (16, 16))
    project.change(training={"device": device, "precision": "auto"}).run_stages(until="predict")
    exact = open_image(path := project.run / "predictions/unseen.zarr/prediction").read()
    monkeypatch.setattr(predict, "blocks_in_flight", lambda device: 3)
    project.change(prediction={"precision": "bf16"}).run_stages(until="predict")
    assert 0 < abs(open_image(path).read() - exact).max() < 0.02
