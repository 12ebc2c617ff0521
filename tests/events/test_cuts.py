"""Cuts on events, and truths that are worked out from several columns."""

import json

import detectors
import h5py
import numpy as np
import pytest
from detectors import read_events, read_table
from projects import assert_same_training

from voxmill.events.toy import write_events


def test_a_cut_is_as_if_the_files_lacked_those_events(events, tmp_path_factory):
    datasets = {
        name: {"split": name, "files": {input_: f"{input_}/{stem}.h5" for input_ in detectors.SHAPES}}
        for name, stem in {"train": "b", "validation": "a", "test": "test"}.items()
    }
    events.change(datasets=None).change(datasets=datasets, training={"shuffle": False})
    without = events.copy(tmp_path_factory.mktemp("x") / "y")
    for file in events.folder.glob("*/*.h5"):
        images, columns = read_events(file)
        passes = (columns["energy"] > 5) & (columns["dir_x"] < 1)
        kept = {name: values[passes] for name, values in columns.items()}
        detectors.write_events(without.folder / file.relative_to(events.folder), images[passes], kept)
        # What is cut may hold anything.
        columns["type"][~passes] = 99
        images[~passes] = np.nan if images.dtype.kind == "f" else 255
        detectors.write_events(file, images, columns)
    events.change(datasets={key: {"where": "energy > 5 and dir_x < 1"} for key in datasets}).run_stages(until="score")
    without.run_stages(until="score")

    assert_same_training(events, without)
    assert (events.run / "metrics.json").read_text() == (without.run / "metrics.json").read_text()
    table = read_table(events.run / "predictions/test.csv")
    ids = read_events("cube/test.h5")[1]["event_id"]
    assert ids[table["row"].astype(int)].tolist() == table["event_id"].astype(int).tolist()
    worst = json.loads(next(events.run.rglob("worst/test.json")).read_text())
    assert {row for _, row, _ in worst} <= set(table["row"].astype(int))


def test_cuts_may_divide_one_file_but_not_share_an_event(events):
    files = {name: f"{name}/b.h5" for name in detectors.SHAPES}
    known = {"files": files, "where": "event_id % 3 != 0"}
    events.change(datasets={"known": known, "unseen": {"files": files, "where": "event_id % 3 == 0"}})
    (run,) = events.plan().runs.values()
    assert {name: dataset.rows for name, dataset in run.datasets.items()} == {
        "known": 48,
        "known_validation": 12,
        "unseen": 30,
    }
    assert "a `where` that excludes" in events.change(datasets={"unseen": {"where": "event_id % 2 == 0"}}).refusal()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("energy > 1e9", 'datasets.known.where: no event meets "energy > 1e9"'),
        ("enrgy > 1", 'datasets.known.where: cube/a.h5: y has no column "enrgy"'),
        ("energy", "other than true and false"),
        ("type == 'muon'", "compares text with a number"),
    ],
)
def test_a_wrong_cut_is_refused_in_planning(events, where, message):
    assert message in events.change(datasets={"known": {"where": where}}).refusal()


def test_a_toy_generates_events_that_pass_its_cut(tmp_path):
    write_events(tmp_path / "toy.h5", 70, 0, "is_track and energy > 30")
    with h5py.File(tmp_path / "toy.h5") as file:
        assert file["y"]["event_id"].tolist() == list(range(70))
        assert file["y"]["is_track"].all() and file["y"]["energy"].min() > 30


def test_classes_values_and_weights_may_be_expressions(events):
    heads = {
        "sort": {"kind": "classes", "classes": {"hard": "abs(type) == 13 and energy > 9", "rest": "otherwise"}},
        "charge": {"kind": "classes", "column": "type < 0", "classes": {"plus": True, "minus": "otherwise"}},
        "part": {"kind": "regression", "column": "energy * share"},
    }
    events.change(task={"heads": None}).change(task={"heads": heads, "weight": "1 + share"}).run_stages(until="score")
    table = read_table(events.run / "predictions/unseen.csv")
    columns = read_events("cube/test.h5")[1]
    is_hard = (np.abs(columns["type"]) == 13) & (columns["energy"] > 9)
    assert table["sort_true"].tolist() == np.where(is_hard, "hard", "rest").tolist()
    assert table["charge_true"].tolist() == np.where(columns["type"] < 0, "plus", "minus").tolist()
    assert table["part_true"].astype(float).tolist() == (columns["energy"] * columns["share"]).tolist()
    counts = json.loads((events.run / "confusion.json").read_text())["unseen"]["sort"]["counts"]
    assert np.sum(counts, axis=1).tolist() == [is_hard.sum(), (~is_hard).sum()]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"one": "type > 0", "two": "abs(type) == 13"}, "meets the conditions of one and two"),
        ({"one": "type == 11", "two": "type == 13"}, "meets the condition of no class"),
        ({"one": "energy", "two": "otherwise"}, '"energy" is no condition'),
    ],
)
def test_each_event_must_meet_the_condition_of_one_class(events, capsys, classes, message):
    assert message in events.change(task={"heads": {"sort": {"kind": "classes", "classes": classes}}}).failure(capsys)
