"""What each release stored opens whole. If one of these fails, write a migration; never make its archive anew."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from detectors import read_table
from projects import Project

from voxmill.cli import main
from voxmill.io.store import open_image
from voxmill.pipeline.folders import RunFolder
from voxmill.settings import flatten

pytestmark = pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)


@pytest.fixture
def stored(archive, kind, tmp_path, monkeypatch):
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(tmp_path)
    if (archive.stem, kind) == ("0.1.0", "hits"):
        pytest.skip("that release did not learn from lists of hits")
    monkeypatch.chdir(tmp_path / kind)
    return Project(tmp_path / kind)


@pytest.mark.parametrize("kind", ["images", "events", "hits"])
def test_a_run_is_reported_and_trains_on_from_its_stored_data(stored, archive, kind):
    scores, history = RunFolder(stored.run).scores(), stored.history
    redone = {"snapshots", "score", "report"}
    if (archive.stem, kind) == ("0.1.0", "images"):
        # This is the changelog's line. Labels are checked now, with their statistics, and tables have more columns.
        stored.change(training={"normalise": "dataset"})
        redone |= {"statistics", "configure", "tune", "segment"}
    assert stored.run_stages().keys() <= redone
    assert RunFolder(stored.run).scores() == pytest.approx(scores)
    assert "On the test data (unseen), the result is" in (stored.results / "tiny/report.html").read_text()
    done = stored.change(training={"iterations": len(history) + 2}).run_stages()
    assert not done.keys() & {"prepare", "statistics", "targets", "sums", "centre"}
    assert stored.history[:-2] == history
    assert stored.leaderboard[0]["state"] == "scored"


@pytest.mark.parametrize("kind", ["images"])
def test_a_run_trains_on_with_the_settings_that_it_began_with(stored):
    before = RunFolder(stored.run).config()["training"]
    normalise = {"normalise": "dataset"} if before["normalise"] is None else {}
    stored.change(training={"iterations": 8} | normalise).train()
    now = flatten(RunFolder(stored.run).config()["training"])
    assert now.items() >= flatten(before | {"iterations": 8} | normalise).items()


@pytest.mark.parametrize("kind", ["images"])
def test_another_normalisation_is_a_new_run_beside_the_stored_one(stored):
    (name,) = stored.change(training={"normalise": {"mean": 0, "std": 255}}).plan().runs
    assert name != stored.run.name


@pytest.mark.parametrize("kind", ["images"])
def test_a_model_predicts_the_image_that_it_did(stored, archive):
    # Since 0.2.0, a run stores its predictions as multiples of 1/256.
    rounding = 0 if archive.stem == "0.1.0" else 1 / 512
    main(["predict", str(stored.run), "test.h5/raw", "again.zarr", "--device", "cpu"])
    then, now = (open_image(at / "prediction") for at in (stored.run / "predictions/unseen.zarr", Path("again.zarr")))
    np.testing.assert_allclose(now.read(), then.read(), atol=1e-4 + rounding)


@pytest.mark.parametrize(
    ("kind", "inputs"), [("events", ["front/test.h5", "--array", "cube", "cube/test.h5"]), ("hits", ["hits/test.h5"])]
)
def test_a_model_predicts_the_events_that_it_did(stored, inputs):
    main(["predict", str(stored.run), inputs[0], "again.csv", *inputs[1:]])
    then, now = map(read_table, (stored.run / "predictions/unseen.csv", Path("again.csv")))
    for column in ("particle_p_muon", "energy_high", "heading_predicted_x"):
        np.testing.assert_allclose(now[column].astype(float), then[column].astype(float), rtol=1e-3)


@pytest.mark.parametrize("kind", ["images"])
def test_stages_that_were_interrupted_are_finished(stored, archive):
    """`interrupted/` has the drafts that the release left when it was stopped in `predict` and `segment`."""
    scores = RunFolder(stored.run).scores()
    for result in ("unseen.zarr", "cells_validation.zarr/segmentation"):
        shutil.rmtree(stored.run / "predictions" / result)
    with zipfile.ZipFile(archive.parent / "interrupted" / archive.name) as drafts:
        drafts.extractall(stored.run)
    stored.change(training={"normalise": "dataset"} if archive.stem == "0.1.0" else {}).run_stages()
    assert RunFolder(stored.run).scores() == pytest.approx(scores)
    assert not list(stored.run.glob(".unfinished-*"))
