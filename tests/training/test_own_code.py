"""The user's own model and loss, from config to prediction."""

import h5py
import numpy as np
import own_nets
import pytest
import torch
import zarr
from projects import Project, write_h5
from scipy.special import expit

RAMP = np.add.outer(0.02 * np.arange(45), -0.01 * np.arange(80)).astype(np.float32)


def prediction(project):
    return zarr.open_array(project.run / "predictions/unseen.zarr/prediction/0", mode="r")[:]


def snapshot(project, iteration=6):
    return zarr.open_group(project.run / f"snapshots.zarr/{iteration}", mode="r")


def with_prior(project, values=RAMP):
    write_h5(project.folder / "prior.h5", prior=values)
    return project.change(datasets={name: {"arrays": {"prior": "prior.h5"}} for name in ("cells", "unseen")})


@pytest.mark.parametrize(
    "shape",
    [{}, {"crop": 3}, {"pool": 2}, {"crop": 2, "pool": 2}, {"crop": 2, "pool": 2, "step": [2, 2], "context": [3, 3]}],
    ids=str,
)
def test_smaller_and_coarser_outputs_lie_where_their_input_did(project, shape):
    """On a ramp, pooling and interpolation are exact, and a shift by any part of a voxel shows."""
    training = {"patch": [24, 20], "augment": False, "snapshot_activations": ["logits", "mean", "output"]}
    with_prior(project).with_own_code("Echo", **shape).change(model={"outputs": ["logits", "mean"]}, training=training)
    project.change(prediction={"block": [14, 30], "rounded": False}).run_stages()
    np.testing.assert_allclose(prediction(project)[2, 2:-2, 2:-2], expit(RAMP)[2:-2, 2:-2], atol=1e-6)

    volumes, crop, pool = snapshot(project)["volumes"], shape.get("crop", 0), shape.get("pool", 1)
    assert volumes["raw"].shape == (24, 20)
    assert volumes["target"].shape == volumes["prediction"].shape == (4, 24 - 2 * crop, 20 - 2 * crop)
    y, x = (np.array(volumes["gt"].attrs["offset"]) // 4).astype(int)
    covered = np.s_[y : y + 24 - 2 * crop, x : x + 20 - 2 * crop]
    with h5py.File("train-labels.h5") as file:
        np.testing.assert_array_equal(volumes["gt"], file["labels"][covered])
    np.testing.assert_allclose(volumes["prediction"][0, 1:-1, 1:-1], expit(RAMP[covered])[1:-1, 1:-1], atol=1e-6)
    assert volumes["raw"].attrs["offset"] == [4 * (y - crop), 4 * (x - crop)]
    assert (volumes["logits"].attrs["offset"], volumes["logits"].attrs["voxel_size"]) == (
        [4 * y, 4 * x],
        [4 * pool] * 2,
    )
    assert dict(volumes["output"].attrs) == dict(volumes["prediction"].attrs)
    assert snapshot(project)["values/mean"][0] == pytest.approx(RAMP[covered].mean(), abs=1e-6)


@pytest.mark.parametrize("inputs", [["raw", "prior", -2], {"gain": -2, "0": "mask", "prior": "prior"}], ids=str)
def test_arrays_and_constants_bind_by_position_and_by_name(project, inputs):
    with_prior(project).with_own_code("Echo").change(model={"inputs": inputs}, prediction={"rounded": False})
    project.run_stages(until="predict")
    np.testing.assert_allclose(prediction(project)[0], expit(-2 * RAMP), atol=1e-6)


def test_a_further_array_may_have_channels_and_turns_with_raw(project):
    with h5py.File("train-labels.h5") as file:
        labels = file["labels"][:]
    with_prior(project, np.stack([labels, 2 * labels], axis=-1))
    plain = {"arrays": {"prior": {"path": "prior.h5", "directional": False}}}
    project.change(datasets={"cells": plain}, model={"inputs": ["raw"]}, training={"snapshot_every": 1}).train()
    for iteration in range(1, 7):
        volumes = snapshot(project, iteration)["volumes"]
        np.testing.assert_array_equal(volumes["prior"], np.stack([volumes["gt"], 2 * volumes["gt"][:]]))


def test_a_loss_gets_a_layer_learns_and_has_each_term_logged(project):
    loss = {"kind": "nets.py:Scaled", "args": {"start": 0.5}, "inputs": {"features": "model.body"}}
    project.with_own_code().change(loss=loss).train()
    assert all(row["loss"] == pytest.approx(row["fit"] + row["sparsity"]) for row in project.history)
    assert project.checkpoint(6)["loss_state_dict"]["scale"] != 0.5


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        ({"kind": "nets.py:squared", "args": {"power": 2}}, lambda p, t, w: (w * (p - t) ** 2).mean()),
        ("torch.nn.L1Loss", lambda p, t, w: np.abs(np.log(p / (1 - p)) - t).mean()),
    ],
)
def test_a_loss_may_be_a_function_or_torchs_own(project, loss, value):
    project.with_own_code("Plain").change(loss=loss, training={"batch_size": 1}).train()
    arrays = (snapshot(project)["volumes"][name][:] for name in ("prediction", "target", "weight"))
    assert project.history[-1]["loss"] == pytest.approx(value(*arrays), rel=1e-5)


@pytest.mark.parametrize("training", [{}, {"freeze": "body"}, {"precision": "fp16"}], ids=str)
def test_snapshots_hold_a_layer_and_its_gradient_as_they_were(project, training):
    """The next layer works in place. By the chain rule, the gradient follows from the output's."""
    watched = {"snapshot_activations": ["model.body.1", "model.head.0"], "checkpoint_every": 1}
    watched |= {"snapshot_gradients": ["model.head.0", "model.body.1"]}
    project.with_own_code().change(training=watched | training).train()
    volumes, kernel = snapshot(project)["volumes"], project.checkpoint(5)["model_state_dict"]["head.1.weight"]
    before_relu, gradient = volumes["model.body.1"][:], volumes["model.body.1_gradients"][:]
    assert before_relu.min() < 0
    assert gradient[before_relu > 0].any()
    assert not gradient[before_relu < 0].any()
    expected = np.einsum("oi,oyx->iyx", kernel[..., 0, 0], volumes["gradients"][:])
    np.testing.assert_allclose(volumes["model.head.0_gradients"], expected, atol=1e-6)
    error = volumes["weight"][:] * (volumes["prediction"][:] - volumes["target"][:])
    np.testing.assert_allclose(volumes["gradients"], error / (2 * error.size), atol=1e-6)


def test_what_is_rarely_meant_gets_a_warning(project, capsys):
    project.with_own_code("dubious").change(loss="torch.nn.MSELoss").run_stages()
    for text in (capsys.readouterr().err, (project.results / "tiny/report.html").read_text()):
        assert all(
            sign in text
            for sign in ("trains in eval mode", "seams between blocks", "ends in a sigmoid", "neither `weight`")
        )
    assert prediction(project).min() > 0.5


def test_a_model_may_give_the_prediction_itself(project):
    project.with_own_code("dubious").change(model={"activated": True}, loss="torch.nn.BCELoss")
    project.run_stages(until="predict")
    assert prediction(project).min() < 0.5
    assert not any("sigmoid" in caution for caution in project.record["cautions"])


def test_a_saved_model_trains_as_its_source_does(project, tmp_path):
    """It is exported in eval mode and with another batch size."""
    source = Project.create(tmp_path / "source").with_own_code("Statistics").change(training={"init_from": "start.pt"})
    model = own_nets.Statistics(1, 4).eval()
    torch.save(model.state_dict(), source.folder / "start.pt")
    torch.export.save(torch.export.export(model, (torch.zeros(2, 1, 16, 16),)), "net.pt2")
    saved = {"kind": "net.pt2", "output_voxel_size": [4, 4]}
    project.change(model=None).change(model=saved, training={"snapshot_activations": ["model.body.1"]})

    for each in (source, project):
        each.change(training={"freeze": "body.1"}).run_stages(until="predict")
    torch.testing.assert_close(
        project.checkpoint(6)["optimizer_state_dict"], source.checkpoint(6)["optimizer_state_dict"]
    )
    assert project.checkpoint(6)["model_state_dict"]["body.4.running_mean"].any()
    np.testing.assert_allclose(prediction(project), prediction(source), atol=1e-5)
    assert not project.record["cautions"]
    assert snapshot(project)["values/model.body.1"].shape == (4, 14, 14)


def test_a_swept_argument_arrives_as_a_number(project):
    runs = project.with_own_code("Echo").change(sweep={"grid": {"model.args.crop": [0, 2]}}).plan().runs
    assert [run.settings.model.args for run in runs.values()] == [{"crop": 0}, {"crop": 2}]


def test_a_run_keeps_its_code_when_the_file_is_edited(project):
    plan = project.with_own_code().train().plan()
    original = (project.folder / "nets.py").read_bytes()
    (project.folder / "nets.py").write_bytes(original + b"# edited\n")
    assert project.plan().runs.keys().isdisjoint(plan.runs)
    assert (project.run / "code/nets.py").read_bytes() == original
    (project.folder / "nets.py").write_bytes(original.replace(b"\n", b"\r\n"))
    assert project.plan().runs.keys() == plan.runs.keys()


def test_what_the_file_imports_from_the_project_counts_too(project):
    package = project.folder / "lab" / "zoo"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "blocks.py").write_text("from sizes import KERNEL\nfrom torch.nn import Conv2d\n")
    (package / "net.py").write_text("from . import blocks\ndef make(): return blocks.Conv2d(1, 4, blocks.KERNEL)\n")
    (project.folder / "sizes.py").write_text("KERNEL = 3\n")
    (project.folder / "unrelated.py").write_text("")
    project.change(model=None).change(model={"kind": "lab/zoo/net.py:make"}).train()
    copied = sorted(file.relative_to(project.run / "code").as_posix() for file in project.run.glob("code/**/*.py"))
    assert copied == ["sizes.py", "zoo/__init__.py", "zoo/blocks.py", "zoo/net.py"]
    (project.folder / "sizes.py").write_text("KERNEL = 5\n")
    assert project.run.name not in project.plan().runs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": "nets.py:squared"}, 'loss.inputs: the loss asks for "power", which nothing provides.'),
        ({"loss": {"inputs": {"target": "tagret"}}}, 'asks for "tagret", which nothing provides.'),
        ({"loss": {"inputs": {"targte": "gt"}}}, "'targte'. The loss takes output, target, weight."),
        ({"loss": {"inputs": {"output": "model.haed"}}}, 'no layer "haed". Did you mean "model.head"?'),
        ({"loss": {"kind": "torch.nn.L1Loss", "args": {"reduction": "none"}}}, "has the shape [2, 4, 16, 16]."),
        ({"model": {"inputs": ["gt"]}}, '"gt" comes from labels'),
        ({"model": {"args": {"out_channels": 3}}}, "its output is 2×3×16×16 of torch.float32, and the task needs 4"),
        ({"model": {"args": {"depth": 3}}}, "with model.args raised TypeError"),
        ({"model": {"args": {"in_channels": 2}}}, "with a raw of 2×1×16×16 (see training.patch): the model raised"),
        ({"model": {"outputs": ["a", "b"]}}, "model.outputs: the model returns 1."),
        ({"model": {"outputs": ["mask"]}}, 'its output "mask" has the name of an array.'),
        ({"model": {"kind": "torch.nn.Conv2d", "args": {"kernel_size": 2}}}, "cannot lie in the middle"),
        ({"training": {"snapshot_gradients": ["logits"]}}, 'training.snapshot_gradients: the model gives no "logits"'),
        ({"training": {"optimizer": "Adamm"}}, 'there is no optimizer "Adamm".'),
        ({"training": {"optimizer": {"args": {"momentum": 1}}}}, "training.optimizer: making it raised TypeError"),
        ({"training": {"freeze": "bdy"}}, 'training.freeze: the model has no part "bdy". Did you mean "body"?'),
        ({"training": {"freeze": "*"}}, "no parameter left to train"),
    ],
)
def test_what_does_not_fit_is_one_message_before_the_first_step(project, capsys, change, message):
    assert message in project.with_own_code().change(**change).failure(capsys)
    assert not project.history


def test_a_file_with_the_name_of_a_library_is_not_passed_over(project, capsys):
    project.with_own_code().change(model={"kind": "zarr.py:Noisy"})
    (project.folder / "nets.py").rename("zarr.py")
    assert "is named zarr too. Rename your own." in project.failure(capsys)


def test_an_array_that_the_model_takes_by_name_must_be_there_for_prediction(project, capsys):
    with_prior(project).with_own_code("Echo").change(datasets={"unseen": {"arrays": None}})
    assert 'datasets.unseen.arrays: the model takes "prior".' in project.failure(capsys)
