"""Inputs that stay lists of hits."""

import json

import detectors
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from detectors import HIT_COLUMNS, SIZES, draw_hits, read_table, table, training_batches, with_hits, write_hits
from projects import assert_same_training

import voxmill
from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.events.input_settings import choose_reading
from voxmill.events.readings import HitReading
from voxmill.project import ROOT
from voxmill.tasks.events import EventInput

OWN_MODELS = """
import torch
class Masked(torch.nn.Module):
    def __init__(self, columns, out_channels):
        super().__init__()
        self.layer = torch.nn.Linear(len(columns["x"]), out_channels)
    def forward(self, x, x_mask):
        return (self.layer(x) * x_mask[..., None]).sum(1)
class Unmasked(Masked):
    def forward(self, x):
        return self.layer(x).mean(1)
class Maximum(Masked):
    def forward(self, x):
        return self.layer(x).amax(1)
class UnmaskedFromZero(Unmasked):
    def __init__(self, columns, out_channels):
        super().__init__(columns, out_channels)
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = with_hits(detectors.create(tmp_path_factory.mktemp("hits")))
    project.change(task={"heads": {"heading": {"uncertainty": True}}}).run_stages()
    return project


def from_median(hits):
    shifted = hits[:, :8].copy()
    shifted[:, 3] -= np.quantile(hits[:, 3], 0.5, method="lower") if len(hits) else 0
    return shifted


def test_hits_are_standardised_by_column_over_the_training_events(events):
    with_hits(events).change(training={"zero_centre": False}).run_stages(until="centre")
    hits = {f"hits/{stem}.h5": list(map(from_median, draw_hits(SIZES[stem], seed))) for seed, stem in enumerate("ab")}
    training = np.concatenate(hits["hits/a.h5"][:30] + hits["hits/b.h5"][:72])
    batch = training_batches(events).batch(np.arange(102))
    # The simulation's own column `origin` is not taken.
    assert batch.arrays["x"].shape == (102, 29, 8)
    for place, features, mask in zip(batch.places, batch.arrays["x"], batch.arrays["x_mask"]):
        expected = (hits[place.item][place.row] - training.mean(axis=0)) / training.std(axis=0)
        np.testing.assert_allclose(features[mask], expected, atol=1e-4)
        assert not features[~mask].any()


def test_coordinates_keep_distances_with_time_at_the_given_speed(events):
    with_hits(events).change(task={"inputs": {"x": {"speed": 0.225}}}).run_stages(until="centre")
    batch = training_batches(events).batch(np.array([0]))
    hits = draw_hits(SIZES[batch.places[0].item[5]], "ab".index(batch.places[0].item[5]))[0]
    ratios = np.diff(batch.arrays["x_coordinates"][0], axis=0) / np.diff(hits[:, :4] * [1, 1, 1, 0.225], axis=0)
    np.testing.assert_allclose(ratios, np.median(ratios), rtol=1e-2)


def test_padded_files_train_as_listed_ones_do(events, tmp_path_factory):
    padded = with_hits(events.copy(tmp_path_factory.mktemp("x") / "y"), slots=40)
    for project in (with_hits(events), padded):
        project.change(training={"shuffle": False}).train()
    ours, theirs = ([row["loss"] for row in project.history] for project in (events, padded))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_augmented_hits_resume_exactly_with_other_workers(events, tmp_path_factory):
    with_hits(events).change(training={"augment": {"rotate": "z", "mirror": "x"}, "iterations": 20})
    other = events.copy(tmp_path_factory.mktemp("x") / "y")
    other.change(training={"iterations": 6}).train().change(training={"iterations": 20, "workers": 2}).train()
    assert_same_training(events.train(), other)


def test_hits_may_be_a_group_of_columns(tmp_path):
    with h5py.File(tmp_path / "hits.h5", "w") as file:
        file.create_group("x").update({"z": [1.0, 2, 3], "t": [7, 5, 9]})
        file["x_indices"] = table(index=[0, 2], n_items=[2, 1])
        hits = choose_reading("x", EventInput(), file).open(file).read(range(2))
    assert (hits.values.tolist(), hits.lengths.tolist()) == ([[1, 2], [2, 0], [3, 0]], [2, 1])


def test_a_long_event_is_thinned_alike_in_any_order_and_keeps_its_count():
    reading = HitReading("x", ("z", "time"), ("z",), "time", (), None, "median", 10, None)
    rng = np.random.default_rng(0)
    # No float holds these nanoseconds.
    hits = {"z": rng.random(100), "time": 1_700_000_000 * 10**9 + np.arange(100) // 2}
    lists = [
        reading.lists(np.zeros(100, int), {name: values[order] for name, values in hits.items()}, range(1))
        for order in (np.arange(100), rng.permutation(100))
    ]
    np.testing.assert_array_equal(lists[0].values, lists[1].values)
    assert lists[0].values[:, 1].tolist() == list(range(-22, 28, 5))
    assert (lists[0].lengths, lists[0].counts) == (10, 100)


def test_the_regions_of_directions_are_calibrated_and_scored(done):
    scores = json.loads((done.run / "metrics.json").read_text())
    columns = read_table(done.run / "predictions/unseen.csv")
    ours, theirs = (
        columns[f"heading_{side}_x"].astype(float) + 1j * columns[f"heading_{side}_y"].astype(float)
        for side in ("predicted", "true")
    )
    is_covered = np.abs(np.angle(ours / theirs, deg=True)) <= columns["heading_radius"].astype(float)
    assert scores["unseen"]["coverage_68/heading"] == is_covered.mean()
    assert scores["known_validation"]["coverage_68/heading"] == 17 / 25
    for _, row, words in json.loads((done.run / "worst/unseen.json").read_text()):
        assert f"± {float(columns['heading_radius'][row]):.3g}°" in words
        assert f"to {float(columns['energy_high'][row]):.3g})" in words


def test_new_files_and_python_give_what_the_run_did_in_any_order_and_form(done, tmp_path, capsys):
    expected = read_table(done.run / "predictions/unseen.csv")["energy_predicted"].astype(float)
    hits = [np.random.default_rng(0).permutation(event) for event in draw_hits(21, 2)]
    write_hits(tmp_path / "new.h5", hits[::-1], {}, slots=50)
    main(["predict", str(done.run), str(tmp_path / "new.h5"), str(tmp_path / "out.csv")])
    np.testing.assert_allclose(read_table(tmp_path / "out.csv")["energy_predicted"][::-1].astype(float), expected, 1e-5)

    model = voxmill.load(done.run)
    frames = [pd.DataFrame(event, columns=HIT_COLUMNS) for event in hits]
    for form in (frames, {"x": [event[:, :8] for event in hits]}, [frame.to_records() for frame in frames]):
        np.testing.assert_allclose(model.predict(form)["energy_predicted"], expected, rtol=1e-5)
    for form, message in [(hits, "of hits×8"), (np.zeros((3, 5, 8)), "as padding does"), (frames[0], "Give a list")]:
        with pytest.raises(UserError, match=message):
            model.predict(form)


def test_hits_in_another_unit_get_a_warning(done, tmp_path, capsys):
    write_hits(
        tmp_path / "new.h5",
        [event * [1, 1, 1, 0.1, 1, 1, 1, 1, 1] + 200 * np.eye(9)[2] for event in draw_hits(20, 7)],
        {},
    )
    main(["predict", str(done.run), str(tmp_path / "new.h5"), str(tmp_path / "out.csv")])
    said = capsys.readouterr().err
    assert "whose time is unlike that in training" in said
    assert "whose pos_z is unlike" in said
    assert "pos_x" not in said


def test_hits_and_images_are_inputs_of_one_model(events, capsys):
    inputs = {"list": {"most_hits": 20}, "image": {"bins": {"tot": [0, 20, 25, 50]}, "where": "dir_z > 0"}}
    with_hits(events).change(task={"inputs": inputs}).run_stages(until="score")
    assert "have more than 20 hits, and are thinned to that" in capsys.readouterr().err
    saved = torch.load(events.run / "model.pt", weights_only=True)
    training = np.concatenate(draw_hits(37, 0)[:30] + draw_hits(90, 1)[:72])
    counts = np.histogram(training[training[:, 6] > 0, 7], [0, 20, 25, 50])[0]
    np.testing.assert_allclose(saved["means"]["image"][0], counts / 102)
    assert {"branches.0.levels.0.0.weight", "branches.1.embed.0.weight"} <= saved["model_state_dict"].keys()


def test_an_own_model_gets_the_hits_by_name_and_must_ignore_the_padding(events, capsys):
    (events.folder / "nets.py").write_text(OWN_MODELS)
    with_hits(events).change(model=None).change(model={"kind": "nets.py:Masked"}).run_stages(until="tabulate")
    for kind in ("Unmasked", "Maximum"):
        said = events.change(model={"kind": f"nets.py:{kind}"}).failure(capsys)
        assert "its output changes with the padding of x" in said
        assert "the parameter x_mask" in said
    with pytest.raises(SystemExit):
        events.change(model={"kind": "nets.py:UnmaskedFromZero"}).run_stages(until="tabulate")
    assert "its output changes with the padding of x" in capsys.readouterr().err


def test_nan_in_a_hit_is_refused_and_the_way_out_works(events, capsys):
    with h5py.File(with_hits(events).folder / "hits/b.h5", "r+") as file:
        file["x"][file["x_indices"]["index"][17], 7] = np.nan
    assert "a hit of row 17 has a NaN or infinite tot. Leave such hits out" in events.failure(capsys)
    assert events.change(task={"inputs": {"x": {"where": "isfinite(tot)"}}}).train().history


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"kind": "cnn"}}, "cnn takes images, and x is a list of hits"),
        ({"task": {"inputs": {"x": {"columns": ["tot"]}}}}, "task.inputs.x.position: this is missing"),
        ({"task": {"inputs": {"x": {"columns": ["pos_x", "tott"]}}}}, 'x has no column "tott"'),
        ({"task": {"inputs": {"x": {"columns": ["pos_x", "time / 9"]}}}}, "Say what gives the hits' time"),
        ({"task": {"inputs": {"x": {"columns": ["pos_x - 9", "pos_y"]}}}}, "Say what gives the hits' position"),
        ({"task": {"inputs": {"x": {"most_hits": 9, "bins": {"tot": [0, 1]}}}}}, "Remove it, or `bins`"),
        ({"task": {"heads": {"x_mask": {"kind": "regression", "column": "energy"}}}}, "an input has such a name"),
    ],
)
def test_settings_that_do_not_suit_hits_are_refused(events, settings, message):
    assert message in with_hits(events).change(**settings).refusal()


def test_hits_with_unusual_columns_or_unmarked_padding_must_be_described(events):
    assert "this is for lists of hits" in events.change(model={"kind": "edgeconv"}).refusal()
    for stem, rows in SIZES.items():
        with h5py.File(with_hits(events).folder / f"{stem}.h5", "w") as file:
            file["x"] = table(eta=np.ones((rows, 4)), phi=np.ones((rows, 4)), pt=np.ones((rows, 4)))
            file["y"] = table(**detectors.truths(rows, 0))
    events.change(datasets={"known": {"files": "?.h5"}, "unseen": {"files": "test.h5"}})
    assert "its hits have the columns eta, phi, pt. Say which" in events.refusal()
    events.change(task={"inputs": {"x": {"columns": ["log(pt)"], "position": ["eta", "phi"]}}})
    assert "tells their hits from padding" in events.refusal()
    assert events.change(task={"inputs": {"x": {"where": "pt > 0"}}}).train().history


def test_the_manuals_config_for_orca4_runs_on_a_list_file(events):
    manual = (ROOT / "docs/how-to/coming-from.md").read_text()
    config = yaml.safe_load(manual.partition("# orca4.yaml")[2].partition("```")[0])
    for seed, stem in enumerate(["a", "b"]):
        columns = detectors.truths(40, seed) | {"particle_type": np.tile([14, -14, 12, 13, 0], 8)}
        columns |= {"is_cc": np.tile([2, 3], 20), "visible_energy": np.arange(40.0), "dir_z": np.ones(40)}
        write_hits(events.folder / f"{stem}.h5", draw_hits(40, seed), columns)
    (events.folder / "list.toml").write_text('[graph]\ntrain_files = ["a.h5"]\nvalidation_files = ["b.h5"]')
    events.config.write_text(yaml.safe_dump(config, sort_keys=False))
    events.change(name="tiny", model={"width": 2}, training={"epochs": 2, "preset": "cpu"}).run_stages(until="tabulate")
    predictions = read_table(events.run / "predictions/simulated_validation.csv")
    assert np.flatnonzero(predictions["ts_true"][:10] == "track").tolist() == [0, 3, 6, 8]
    assert predictions["energy_true"][:3].astype(float).tolist() == [1, 1, 2]
