"""A second network that takes the first one's prediction."""

import numpy as np
import pytest
import torch
from projects import Project

import voxmill
from voxmill.images.phantom import tissue
from voxmill.models.combined import AutoContext
from voxmill.models.levels import Levels
from voxmill.models.unet import UNet
from voxmill.volumes.volume import Volume


def weights_of(run):
    return torch.load(run / "model.pt")["model_state_dict"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A finished experiment, to which auto-context is added."""
    project = Project.create(tmp_path_factory.mktemp("auto_context")).change(task={"lsds": True})
    project.run_stages()
    first = project.run
    assert project.change(model={"auto_context": True}).run_stages()["train"] == 1
    (second,) = set(project.runs) - {first}
    return project, first, second


def test_the_second_run_holds_the_first_network_unchanged(both):
    project, first, second = both
    within = weights_of(second)
    for name, value in weights_of(first).items():
        torch.testing.assert_close(within[f"first.{name}"], value)
    assert within["second.down.0.0.weight"].shape[1] == 1 + len(within["second.head.weight"])
    assert {row["run"]: row["model.auto_context"] for row in project.leaderboard} == {
        first.name: "false",
        second.name: "true",
    }


def test_blocks_change_no_prediction(both):
    model = voxmill.load(both[2])
    raw, _ = tissue((70, 90), 5)
    predictor = model._predictor
    volume = Volume.of(raw, predictor.geometry)
    inputs = predictor.inputs({"raw": volume})
    whole, in_blocks = (predictor.predict(inputs, volume.box, block, False) for block in (None, [16, 16]))
    np.testing.assert_allclose(in_blocks, whole, atol=1e-6)


def test_the_second_network_gets_the_prediction_for_the_patch_as_it_was_turned():
    levels = Levels.of((1, 1), [[2, 2]])
    first = UNet(1, 2, 4, levels)
    network = AutoContext(first, UNet(3, 2, 4, levels), torch.sigmoid).train()
    given = []
    network.second.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    turned = torch.rand(2, 1, 8, 8).flip(-1).transpose(-1, -2)
    network(turned).sum().backward()
    torch.testing.assert_close(given[0], torch.cat([turned, first.eval()(turned).sigmoid()], dim=1))
    assert all(parameter.grad is None for parameter in first.parameters())
    assert not first.down[0][1].num_batches_tracked


@pytest.mark.parametrize(
    "sweep",
    [
        {},
        {"grid": {"model.auto_context": [True, False]}},
        {"variants": {"two": {}, "one": {"model.auto_context": False}}},
    ],
)
def test_each_fold_builds_on_the_first_network_of_that_fold(project, sweep):
    plan = project.change(model={"auto_context": True}, sweep=sweep | {"folds": 2}).plan()
    seconds = [run for run in plan.runs.values() if run.first_network]
    assert (len(plan.runs), len(seconds)) == (4, 2)
    for run in seconds:
        assert plan.runs[run.first_network].datasets == run.datasets
        (training,) = (job for job in plan.jobs.values() if job.stage == "train" and job.run == run.name)
        assert [plan.jobs[need].run for need in training.needs if plan.jobs[need].stage == "train"] == [
            run.first_network
        ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sweep": {"halving": True}}, "sweep.halving: it might drop the first network"),
        ({"training": {"freeze": "down"}}, "model.auto_context: it starts from random weights"),
    ],
)
def test_what_cannot_go_with_it_is_refused(project, settings, words):
    assert words in project.change(model={"auto_context": True}).change(**settings).refusal()
