import numpy as np
import pytest
import torch
from projects import write_h5

from voxmill.models.levels import Levels
from voxmill.models.unet import UNet
from voxmill.pipeline.context import read_versioned
from voxmill.planner import explain_derived_settings


def tiles(project, shape, side, voxel_size, task, value=None, **training):
    """A minimal config on a chequerboard, whose objects are `side` voxels wide."""
    *_, y, x = np.indices(shape) // side
    labels = (y + x) % 2 * (value or y * 100 + x + 1)
    write_h5("tiles.h5", raw=labels.astype("f4"), labels=labels)
    section = {"raw": "tiles.h5/raw", "labels": "tiles.h5/labels", "voxel_size": voxel_size}
    write_h5("other.h5", raw=labels[..., ::-1].astype("f4"), labels=labels[..., ::-1])
    other = section | {"raw": "other.h5/raw", "labels": "other.h5/labels", "split": "validation"}
    project.change(datasets=None, task=None, model=None, training=None)
    project.change(datasets={"tiles": section, "other": other}, task=task, training=training).run_stages("configure")
    plan = project.plan()
    (run,) = plan.runs.values()
    found = read_versioned(plan.paths.configuration(run.configuration))["derived"]
    return {name: own["value"] for name, own in found.items()}, explain_derived_settings(plan)


@pytest.mark.parametrize("side", [16, 32])
def test_lengths_follow_the_objects(project, side):
    derived, said = tiles(project, (256, 256), side, [2, 2], {"kind": "affinities", "lsds": True})
    assert derived["task.offsets"] == [[1, 0], [0, 1], [side // 4, 0], [0, side // 4]]
    assert derived["task.lsds.sigma"] == side
    assert f"task.lsds.sigma is {side}.0: half the width: an object is {2 * side} units ({side} voxels) wide" in said
    assert "objects 50.0%" in said


def test_wide_regions_in_thick_sections_get_a_flat_network_with_a_stride(project):
    task = {"kind": "distance", "classes": {"dark": [7]}}
    derived, said = tiles(project, (2, 512, 512), 64, [50, 5, 5], task, value=7, iterations=1, device="cpu")
    assert (derived["model.per_section"], derived["model.stride"], derived["task.scale"]) == (True, [1, 4, 4], 46)
    assert derived["training.patch"] == [1, 384, 384]
    assert "dark 50.0%" in said
    assert "alike along y and x" in said


def test_targets_of_validation_data_follow_the_lengths_that_training_data_give(project):
    def targets():
        (run,) = project.plan().runs.values()
        return run.targets_key(run.datasets["unseen"])

    project.change(datasets={"unseen": {"split": "validation"}})
    before = targets()
    assert project.change(datasets={"cells": {"region": {"x": [0, 40]}}}) and targets() != before
    before = project.change(task={"offsets": [[1, 0], [0, 1]]}) and targets()
    assert project.change(datasets={"cells": {"region": None}}) and targets() == before


@pytest.mark.parametrize(("shape", "budget"), [((400, 400), 20), ((400, 400), 80), ((48, 48, 48), 40)])
def test_a_step_holds_most_of_its_budget_and_no_more(project, shape, budget):
    derived, _ = tiles(project, shape, 8, [1] * len(shape), {"kind": "hot_distance"}, budget_mib=budget)
    network, held = UNet(1, 2, derived["model.width"], Levels.of([1] * len(shape), derived["model.pooling"])), {}

    def hold(tensor):
        held[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor):
        network(torch.zeros(derived["training.batch_size"], 1, *derived["training.patch"]))
    assert 0.4 * budget < sum(held.values()) / 2**20 < budget


def test_the_balance_of_events_is_named(events):
    events.run_stages("configure")
    assert "Of the training events, in particle: muon " in explain_derived_settings(events.plan())


def test_runs_whose_outputs_differ_are_configured_apart(project):
    project.change(task=None).change(task={"kind": "embedding"}, sweep={"grid": {"task.free_stds": [[], [0.3]]}})
    assert len({run.configuration for run in project.plan().runs.values()}) == 2
