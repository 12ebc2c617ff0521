"""Staged training."""

import shutil

import numpy as np
import own_nets
import pytest
import torch
import zarr
from projects import Project

STILL = {"optimizer": {"kind": "SGD", "lr": 1e-30}}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("pretrained"))
    project.change(name="first", task={"lsds": {"sigma": 12}}, sweep={"grid": {"training.optimizer.lr": [1e-9, 1]}})
    project.run_stages()
    return project


@pytest.fixture
def second(pretrained, tmp_path, monkeypatch):
    copy = pretrained.copy(tmp_path / "copy").change(name="tiny", task={"lsds": None}, sweep=None)
    monkeypatch.chdir(copy.folder)
    return copy


def best_run(project):
    experiment = project.results / "first"
    return experiment / "runs" / (experiment / "leaderboard.csv").read_text().splitlines()[1].split(",")[0]


def test_a_second_stage_takes_what_fits_and_holds_a_part_still(second, capsys):
    second.change(training={"init_from": "first", "freeze": ["down", "up.*.1"], "optimizer": "Adam"}).train()
    assert "not loaded, since of another shape: head.weight (10×4×1×1, not 4×4×1×1)" in capsys.readouterr().err
    before = torch.load(best_run(second) / "model.pt", weights_only=True)["model_state_dict"]
    after = torch.load(second.run / "model.pt", weights_only=True)["model_state_dict"]
    still = {name for name in before if torch.equal(before[name], after[name])}
    assert still == {name for name in before if name.startswith(("down.", "up.0.1."))}


def test_the_count_goes_on_and_the_runs_own_checkpoint_wins(second):
    origin = shutil.copy(best_run(second) / "checkpoints/4.pt", "origin.pt")
    second.change(training={"init_from": {"path": origin, "keep_count": True}, "warmup": 4}).train()
    (second.folder / origin).unlink()
    rates = {
        row["iteration"]: row["learning_rate"] for row in second.change(training={"iterations": 9}).train().history
    }
    assert rates == pytest.approx({5: 0.00075, 6: 0.0015, 7: 0.00225, 8: 0.003, 9: 0.003})
    assert (second.run / "snapshots.zarr/5").exists()


def test_other_weights_are_another_run_but_another_decoder_is_not(second):
    runs = second.change(training={"init_from": str(best_run(second))}).plan().runs.keys()
    first = Project(second.folder)
    config = second.config.read_text()
    first.change(name="first", task={"lsds": {"sigma": 12}, "decoder": {"min_size": 3}}, training={"init_from": None})
    first.change(sweep={"grid": {"training.optimizer.lr": [1e-9, 1]}})
    assert first.run_stages().keys() == {"tune", "segment", "score", "report"}
    second.config.write_text(config)
    assert second.plan().runs.keys() == runs
    assert second.change(training={"init_from": str(best_run(second) / "checkpoints/4.pt")}).plan().runs.keys() != runs


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["plain", "DataParallel"])
def test_gunpowders_checkpoints_load_as_they_are(project, wrap):
    model = own_nets.Plain(1, 4)
    state = {"model_state_dict": wrap(model).state_dict()}
    torch.save(
        state | {"optimizer_state_dict": torch.optim.Adam(model.parameters()).state_dict()}, "model_checkpoint_4"
    )
    training = STILL | {"init_from": {"path": "model_checkpoint_4", "keep_count": True}}
    project.with_own_code("Plain").change(training=training).train()
    assert [row["iteration"] for row in project.history] == [5, 6]
    torch.testing.assert_close(project.checkpoint(6)["model_state_dict"], model.state_dict())


def test_what_was_not_loaded_is_not_frozen(second, capsys):
    said = second.change(training={"init_from": "first", "freeze": "head"}).failure(capsys)
    assert "head.weight, head.bias would be frozen without weights" in said


def test_the_scale_of_raw_can_be_that_of_the_weights(project):
    augment = {"intensity_scale": 0, "intensity_shift": 0}
    project.run_stages(until="configure")
    project.change(training={"normalise": {"mean": 0, "std": 255}, "augment": augment}).train()
    raw = zarr.open_array(project.run / "snapshots.zarr/6/volumes/raw", mode="r")[:] * 255
    np.testing.assert_allclose(raw, raw.round().clip(0, 255), atol=1e-4)


def test_weights_with_a_flipped_bit(project, capsys):
    weights = own_nets.Plain(1, 4).state_dict()
    torch.save(weights, file := project.folder / "start.pt")
    sound = weights["head.weight"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(sound, bytes([sound[0] ^ 1]) + sound[1:]))
    assert "checksums do not match" in project.with_own_code("Plain").change(
        training={"init_from": "start.pt"}
    ).failure(capsys)


@pytest.mark.parametrize(
    ("content", "init", "message"),
    [
        (own_nets.Plain(1, 4), {}, "holds more than weights"),
        ({"other.weight": torch.zeros(1)}, {}, "no weights in start.pt fit the model."),
        (own_nets.Plain(1, 4).state_dict(), {"keep_count": True}, "does not say which iteration"),
        (
            {"state_dict": own_nets.Plain(1, 4).state_dict(), "iteration": 6},
            {"keep_count": True},
            "the run starts at 6.",
        ),
    ],
)
def test_weights_that_cannot_serve(project, capsys, content, init, message):
    torch.save(content, "start.pt")
    project.with_own_code("Plain").change(training={"init_from": {"path": "start.pt"} | init})
    assert message in project.failure(capsys)
