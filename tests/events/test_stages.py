import json
import shutil

import detectors
import h5py
import numpy as np
import pytest
import torch
from detectors import read_events, read_table
from projects import assert_same_training, rules_run
from sklearn import metrics

from voxmill.cli import main

OWN_MODEL = """
import torch
class Net(torch.nn.Module):
    def __init__(self, shapes, heads):
        super().__init__()
        self.heads = torch.nn.ModuleDict({n: torch.nn.Linear(30 + shapes["cube"][0], w) for n, w in heads.items()})
    def forward(self, front, cube):
        features = torch.cat([front.flatten(1), cube.mean((2, 3, 4))], 1)
        return {name: head(features) for name, head in reversed(self.heads.items())}
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = detectors.create(tmp_path_factory.mktemp("events"))
    project.change(task={"weight": "share"}, prediction={"export": "hdf5"}).run_stages()
    return project


def test_the_table_has_the_files_truths_in_their_order(done):
    table = read_table(done.run / "predictions/known_validation.csv")
    files = [read_events(done.folder / f"cube/{stem}.h5")[1] for stem in "ab"]
    held = {name: np.concatenate([files[0][name][30:], files[1][name][72:]]) for name in files[0]}
    assert table["file"].tolist() == ["cube/a.h5"] * 7 + ["cube/b.h5"] * 18
    assert table["row"].astype(int).tolist() == [*range(30, 37), *range(72, 90)]
    assert table["event_id"].astype(int).tolist() == held["event_id"].tolist()
    assert table["energy_true"].astype(float).tolist() == held["energy"].tolist()
    assert table["particle_true"].tolist() == ["electron" if kind == 11 else "muon" for kind in held["type"]]
    with h5py.File(done.run / "predictions/known_validation.h5") as file:
        assert file["predictions"].dtype.names == tuple(table)
        assert file["predictions"]["event_id"].tolist() == held["event_id"].tolist()


def test_the_scores_follow_from_the_table(done):
    table, scores = read_table(done.run / "predictions/unseen.csv"), json.loads((done.run / "metrics.json").read_text())
    true, value, low, high = (table[f"energy_{end}"].astype(float) for end in ("true", "predicted", "low", "high"))
    ours, theirs = (
        table[f"heading_{side}_x"].astype(float) + 1j * table[f"heading_{side}_y"].astype(float)
        for side in ("predicted", "true")
    )
    expected = {
        "accuracy/particle": metrics.accuracy_score(table["particle_true"], table["particle_predicted"]),
        "roc_auc/particle": metrics.roc_auc_score(table["particle_true"], table["particle_p_muon"].astype(float)),
        "median_error/energy": np.median(np.log10(value / true)),
        "coverage_68/energy": ((low <= true) & (true <= high)).mean(),
        "angular_error/heading": np.median(np.abs(np.angle(ours / theirs, deg=True))),
    }
    assert {name: scores["unseen"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert scores["known_validation"]["coverage_68/energy"] == 17 / 25
    assert np.sum(json.loads((done.run / "confusion.json").read_text())["unseen"]["particle"]["counts"]) == 21


def test_the_model_alone_predicts_files_without_truths_as_the_run_did(done, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(done.run / "model.pt", ".")
    for name in detectors.SHAPES:
        detectors.write_events(tmp_path / f"{name}.h5", read_events(done.folder / name / "test.h5")[0], {})
    main(["predict", "model.pt", "front.h5", "out.csv", "--array", "cube", "cube.h5"])
    ours, theirs = read_table(tmp_path / "out.csv"), read_table(done.run / "predictions/unseen.csv")
    assert ours.keys() == {name for name in theirs if "_true" not in name} - {"event_id", "share"}
    assert all((ours[name] == theirs[name]).all() for name in ours.keys() - {"file"})
    for arguments, message in [
        (["front.h5", "other.csv"], "the model takes 5×6×5×2 for cube. Give that input's files with --array cube"),
        (["front.h5", "out.csv", "--array", "cube", "cube.h5"], "--overwrite"),
        (["front.h5", "cube.h5", "--array", "cube", "cube.h5", "--overwrite"], "input"),
        (["front.h5", "out.zarr"], "Use .csv or .h5"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["predict", "model.pt", *arguments])


def test_data_beyond_the_pool_are_shuffled_whole_and_resume_exactly(events, tmp_path_factory):
    detectors.add_events(events.folder, "c", 1500, seed=5)
    events.change(training={"shuffle_mib": 1, "batch_size": 62, "iterations": 30}, task={"weight": "share"})
    other = events.copy(tmp_path_factory.mktemp("x") / "y")
    other.change(training={"iterations": 10}).train().change(training={"iterations": 30, "workers": 2}).train()
    assert_same_training(events.train(), other)

    rows = detectors.training_batches(events, range(62))
    epoch = [rows[iteration] for iteration in range(1, 22)]
    places = [(place.item, place.row) for batch in epoch for place in batch.places]
    assert rows.order.pooled < len(set(places)) == len(places) == 30 + 72 + 1200
    assert np.mean(np.diff([row for _, row in places]) == 1) < 0.1
    assert np.mean([batch.arrays["weight"] for batch in epoch]) == pytest.approx(1)


def test_hits_outside_all_bins_are_refused_in_new_files(events):
    for name, shift in (("near", 0), ("far", 100)):
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"] = detectors.table(time=shift + np.random.default_rng(0).random(120))
            file["x_indices"] = detectors.table(index=np.arange(0, 120, 3), n_items=np.full(40, 3))
            file["y"] = detectors.table(**detectors.truths(40, 0))
    hits = {"inputs": {"t": {"bins": {"time": {"range": [0, 1], "count": 6}}}}}
    events.change(datasets=None).change(datasets={"all": {"files": "near.h5"}}, task=hits).train()
    with pytest.raises(SystemExit, match=r"no hit of far\.h5 lies within the bins of t"):
        main(["predict", str(events.run), "far.h5", "out.csv"])
    assert not (events.folder / "out.csv").exists()


def test_events_without_weight_teach_nothing(events, tmp_path_factory):
    detectors.rewrite(events.folder, "b", share=np.zeros(90))
    other = events.change(task={"weight": "share"}).copy(tmp_path_factory.mktemp("x") / "y")
    detectors.rewrite(other.folder, "b", type=np.full(90, 11))
    assert_same_training(events.train(), other.train())


def test_an_own_model_gets_inputs_by_name_and_returns_heads_by_name(events):
    (events.folder / "nets.py").write_text(OWN_MODEL)
    events.change(model=None).change(model={"kind": "nets.py:Net"}).run_stages(until="tabulate")
    saved, table = torch.load(events.run / "model.pt"), read_table(events.run / "predictions/unseen.csv")
    front = read_events("front/test.h5")[0] - saved["means"]["front"].numpy()
    cube = np.moveaxis(read_events("cube/test.h5")[0], -1, 1) - saved["means"]["cube"].numpy()
    weight, bias = (saved["model_state_dict"][f"heads.heading.{name}"].numpy() for name in ("weight", "bias"))
    x, y = (np.hstack([front.reshape(21, -1), cube.mean((2, 3, 4))]) @ weight.T + bias).T
    np.testing.assert_allclose(table["heading_predicted_x"].astype(float), x / np.hypot(x, y), atol=1e-4)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("energy", np.nan, "task.heads.energy: energy is NaN in row 4."),
        ("energy", 0, "energy is 0 in row 4, which has no logarithm"),
        ("type", 15, "task.heads.particle: type is 15 in row 4, which no class has"),
        ("share", -1, "task.weight: share is negative in row 4"),
    ],
)
def test_a_wrong_truth_in_the_test_data_stops_it_before_training(events, capsys, column, value, message):
    values = detectors.truths(21, 2)[column]
    values[4] = value
    detectors.rewrite(events.folder, "test", **{column: values})
    said = events.change(task={"weight": "share"}).failure(capsys)
    assert "datasets.unseen: cube/test.h5" in said
    assert message in said
    assert not events.history


def test_inputs_of_different_events_are_refused(events, capsys):
    detectors.write_events(events.folder / "front/a.h5", read_events("front/a.h5")[0], detectors.truths(37, 8))
    assert "cube/a.h5 and front/a.h5 differ in" in events.failure(capsys)


def test_nan_in_an_image_is_refused(events, capsys):
    with h5py.File("cube/b.h5", "r+") as file:
        file["x"][17, 0, 0, 0, 1] = np.nan
    assert "cube/b.h5: the image in row 17 holds NaN" in events.failure(capsys)


@pytest.mark.slow
def test_a_sweep_on_events_runs_through_snakemake(events):
    ran = rules_run(events.change(sweep={"grid": {"training.devices": [1, 2]}}).snakemake())
    assert (ran["sum_images"], ran["average_images"], ran["train_run"], ran["tabulate_events"]) == (4, 1, 2, 4)
    assert "unseen/roc_auc/particle" in (events.results / "tiny/report.html").read_text()
    assert not rules_run(events.snakemake())
