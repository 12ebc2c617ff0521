"""New data in the workflow: a finished model, masks, reading in place, and what is kept or made again."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
import zarr
from projects import Project, rules_run

import voxmill
from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.files import files_in, read_json
from voxmill.images import grid, plan
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor
from voxmill.metrics.instances import dense_scores
from voxmill.planner import pending_jobs, summarise
from voxmill.volumes import tiling
from voxmill.volumes.ids import Overlaps

RAW, LABELS = tissue((96, 160), seed=4)
AGGLOMERATION = {"decoder": {"kind": "agglomeration", "merge": 0.5, "prominence": 0.001}}


@pytest.fixture
def applying(trained, tmp_path, monkeypatch):
    """An experiment with nothing but a model and a Zarr."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.results / "tiny/model", "model")
    zarr.create_array("new.zarr", data=RAW, chunks=(32, 32))
    project = Project(tmp_path)
    settings = {"name": "tiny", "model": {"from": "model"}, "datasets": {"new": {"raw": "new.zarr"}}}
    project.config.write_text(yaml.safe_dump(settings | {"training": {"device": "cpu", "threads": 1}}))
    return project


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setitem(tiling.CHUNK, "yx", (32, 32))
    monkeypatch.setitem(tiling.BLOCK, "yx", (64, 64))


def result(project, name):
    return zarr.open_array(project.run / "predictions/new.zarr" / name / "0", mode="r")[...]


def pending(project):
    planned = project.plan()
    return Counter(planned.jobs[member].stage for job in pending_jobs(planned) for member in job.members or [job.id])


def times(folder):
    return {file: file.stat().st_mtime_ns for file in files_in(folder)}


def test_a_model_alone_segments_a_zarr_in_place(applying):
    assert "read in place" in summarise(applying.plan())
    assert applying.run_stages() == Counter(adopt=1, predict=1, segment=1, report=1)
    assert not (applying.results / "data").exists()
    np.testing.assert_array_equal(result(applying, "segmentation"), voxmill.load("model").predict(RAW))
    assert (applying.run / "overlays/new.png").exists()
    assert pending(applying.change(task={"decoder": {"min_size": 400}})) == Counter(segment=1, report=1)
    applying.run_stages()
    np.testing.assert_array_equal(result(applying, "segmentation"), voxmill.load("model").predict(RAW, min_size=400))


def test_it_is_scored_on_labelled_data(trained, applying, capsys):
    unseen = {"raw": str(trained.folder / "test.h5"), "labels": str(trained.folder / "test-labels.h5")}
    applying.change(datasets={"unseen": unseen}).run_stages()
    assert read_json(applying.run / "metrics.json") == {"unseen": read_json(trained.run / "metrics.json")["unseen"]}
    for command, said in [("leaderboard", "On unseen:\n  "), ("status", "predict: 2 of 2 jobs")]:
        main([command, "experiment.yaml"])
        assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"from": "nowhere"}}, "model.from: nowhere does not exist"),
        ({"model": {"from": "experiment.yaml"}}, "model.from: experiment.yaml is no model"),
        ({"model": {"width": 8}}, "model.width: a finished model brings its own settings"),
        ({"task": {"lsds": True}}, "task: the model brings its task"),
        ({"task": {"decoder": {"min_size": [1, 2]}}}, "task.decoder.min_size: nothing is tuned here"),
        ({"sweep": {"seeds": 2}}, "sweep: this is for training"),
        ({"datasets": {"new": {"split": "train"}}}, "datasets.new.split: `model.from` trains nothing"),
        ({"prediction": {"keep": ["fragments"]}}, "prediction.keep: only .* `agglomeration` has fragments"),
        ({"prediction": {"thresholds": 0.95}}, "prediction.thresholds.*0.9"),
    ],
)
def test_what_does_not_go_with_a_finished_model_is_refused(applying, change, message):
    with pytest.raises(UserError, match=message):
        applying.change(**change).plan()


def test_a_finished_model_runs_its_code_only_if_it_is_trusted(project):
    run = project.with_own_code("Plain").train().run
    shutil.move(run, "theirs")
    shutil.rmtree(project.results)
    settings = {"name": "tiny", "model": {"from": "theirs"}, "datasets": {"new": {"raw": "test.h5"}}}
    project.config.write_text(yaml.safe_dump(settings))
    assert "would run code: 'nets:Plain'" in project.refusal()
    project.change(model={"trust_code": True})
    assert "not yet tuned" in summarise(project.plan())
    project.run_stages()
    assert result(project, "segmentation").shape == (45, 80)


@pytest.mark.parametrize("segment_block", [None, [48, 48]])
def test_only_what_a_coarse_mask_holds_is_predicted(applying, small_blocks, monkeypatch, segment_block):
    applying.change(prediction={"segment_block": segment_block}).run_stages()
    prediction, segmentation = (result(applying, name) for name in ("prediction", "segmentation"))
    coarse = np.zeros((12, 20), np.uint8)
    coarse[1:7, 2:9] = coarse[7:9, 2:5] = 255
    inside = coarse.repeat(8, 0).repeat(8, 1) > 0
    tifffile.imwrite("mask.tif", coarse)
    boxes = []

    def noting(predictor, inputs, box, *rest, predict=ImagePredictor.predict):
        boxes.append(box)
        return predict(predictor, inputs, box, *rest)

    monkeypatch.setattr(ImagePredictor, "predict", noting)
    mask = {"mask": {"path": "mask.tif", "voxel_size": [32, 32]}, "voxel_size": [4, 4], "unit": "nm"}
    assert not applying.change(datasets={"new": mask}, jobs={"minutes": 0}).run_stages()["prepare"]
    assert sum(box.size for box in boxes) < 1.1 * inside.sum()
    np.testing.assert_allclose(result(applying, "prediction"), prediction * inside, atol=1 / 255)
    masked = result(applying, "segmentation")
    np.testing.assert_array_equal(masked != 0, inside)
    assert dense_scores(Overlaps.of(segmentation[inside], masked[inside]))[2] < 0.4


def test_nothing_is_found_outside_a_mask_where_zero_would_be_foreground(project):
    tifffile.imwrite("mask.tif", (np.indices((45, 80))[1] < 30).astype(np.uint8))
    new = {"split": "predict", "raw": "test.h5", "voxel_size": [4, 4], "mask": "mask.tif"}
    task = {"kind": "distance", "decoder": {"kind": "components", "threshold": -0.9, "min_size": 0}}
    project.change(task=None).change(task=task, datasets={"new": new}).run_stages()
    assert (result(project, "prediction")[0, :, 30:] == -1).all()
    assert result(project, "segmentation").any(axis=0).tolist() == [True] * 30 + [False] * 50


@pytest.mark.parametrize("minutes", [0, 5])
def test_one_more_image_costs_one_image(applying, minutes):
    Path("images").mkdir()
    for number in range(3):
        tifffile.imwrite(f"images/{number}.tif", RAW[number * 20 :][:40])
    applying.change(datasets={"new": {"raw": "images"}}, jobs={"minutes": minutes}).run_stages()
    results = applying.run / "predictions/new.zarr"
    before = {name: times(results / name) for name in ("0/prediction", "0/segmentation")}
    tifffile.imwrite("images/3.tif", RAW[:30])
    tifffile.imwrite("images/1.tif", RAW[:35])
    Path("images/2.tif").unlink()
    applying.run_stages()
    assert {name: times(results / name) for name in before} == before
    assert sorted(path.name for path in results.iterdir()) == ["0", "1", "3", "zarr.json"]
    for name, rows in {"0": 40, "1": 35, "3": 30}.items():
        np.testing.assert_array_equal(
            result(applying, f"{name}/segmentation"), voxmill.load("model").predict(RAW[:rows])
        )
    assert len((applying.run / "predictions/new.counts.csv").read_text().splitlines()) == 4
    assert not pending(applying)

    next(file for file in before["0/prediction"] if "c" in file.parts).unlink()
    applying.run_stages()
    assert times(results / "0/prediction").keys() == before["0/prediction"].keys()
    assert not pending(applying)


def test_an_input_that_changes_after_planning_is_not_stored_under_its_old_key(applying, monkeypatch, capsys):
    def changing(predictor, *arguments, predict=ImagePredictor.predict):
        zarr.open_array("new.zarr")[:5] = 0
        return predict(predictor, *arguments)

    monkeypatch.setattr(ImagePredictor, "predict", changing)
    with pytest.raises(SystemExit):
        applying.run_stages()
    assert "it changed after the jobs were planned" in capsys.readouterr().err
    assert not (applying.run / "predictions").exists()


def test_a_prediction_is_rounded_at_every_scale_and_takes_under_a_byte_a_value(applying):
    applying.run_stages()
    folder = applying.run / "predictions/new.zarr/prediction"
    for _, scale in zarr.open_group(folder, mode="r").arrays():
        assert scale.dtype == np.float32
        assert not (scale[...] * 256 % 1).any()
    assert sum(file.stat().st_size for file in files_in(folder / "0")) < 1.1 * result(applying, "prediction").size


def test_a_prediction_that_was_dropped_is_made_again_only_when_it_is_needed(applying):
    applying.run_stages()
    assert applying.change(prediction={"keep": []}).run_stages() == Counter(discard=1, report=1)
    assert sorted(path.name for path in (applying.run / "predictions/new.zarr").iterdir()) == [
        "segmentation",
        "zarr.json",
    ]
    assert not pending(applying)
    assert pending(applying.change(prediction={"export": "tiff"})) == Counter(export=1, report=1)
    assert pending(applying.change(task={"decoder": {"min_size": 99}}))["predict"] == 1
    for keep in (["prediction"], [], ["prediction"], []):
        applying.change(prediction={"keep": keep}).run_stages()
        assert (applying.run / "predictions/new.zarr/prediction").exists() == bool(keep)


def test_images_whose_predictions_were_dropped_are_not_predicted_for_one_more(applying, monkeypatch):
    Path("images").mkdir()
    tifffile.imwrite("images/0.tif", RAW[:40])
    applying.change(datasets={"new": {"raw": "images"}}, prediction={"keep": []}).run_stages()
    boxes = []

    def noting(predictor, inputs, box, *rest, predict=ImagePredictor.predict):
        boxes.append(box.shape)
        return predict(predictor, inputs, box, *rest)

    monkeypatch.setattr(ImagePredictor, "predict", noting)
    tifffile.imwrite("images/1.tif", RAW[:30])
    applying.run_stages()
    (applying.run / "predictions/new.counts.csv").unlink()
    applying.run_stages()
    assert boxes == [(30, 160)]
    assert len((applying.run / "predictions/new.counts.csv").read_text().splitlines()) == 3
    assert not pending(applying)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.slow
def test_further_thresholds_are_made_of_kept_fragments(applying, small_blocks, zarr_format):
    prediction = {"keep": ["fragments"], "segment_block": [16, 24], "thresholds": [0.5], "zarr_format": zarr_format}
    applying.change(task=AGGLOMERATION, prediction=prediction).run_stages()
    np.testing.assert_array_equal(result(applying, "segmentation_0.5"), result(applying, "segmentation"))
    results = applying.run / "predictions/new.zarr"
    before = times(results / "segmentation_0.5")
    applying.change(prediction={"thresholds": [0.1, 0.5, 0.8]}, jobs={"minutes": 0})
    assert set(pending(applying)) == {"agglomerate", "report"}
    applying.run_stages()
    assert times(results / "segmentation_0.5") == before
    counts = [result(applying, f"segmentation_{threshold}").max() for threshold in (0.1, 0.5, 0.8)]
    assert counts[0] < counts[1] < counts[2]

    graph = zarr.open_group(results / "graph", mode="r")
    fragments = result(applying, "fragments")
    nodes, voxels = np.unique(fragments, return_counts=True)
    np.testing.assert_array_equal([graph["nodes"][...], graph["voxels"][...]], [nodes, voxels])
    for ending in ("", "_0.8"):
        objects = graph[f"objects{ending}"][...][np.searchsorted(nodes, fragments)]
        np.testing.assert_array_equal(objects, result(applying, f"segmentation{ending}"))
    pairs = [np.stack([own[:-1], own[1:]], -1).reshape(-1, 2) for own in (fragments, fragments.T)]
    touching = Counter(tuple(sorted(pair)) for pair in np.concatenate(pairs).tolist() if pair[0] != pair[1])
    assert dict(zip(map(tuple, graph["edges"][...].tolist()), graph["contact"][...])) == touching

    applying.change(task={"decoder": {"merge": 0.8}}, prediction={"thresholds": None}).run_stages()
    assert result(applying, "segmentation").max() == counts[2]
    assert not [*results.glob("segmentation_*"), *results.glob("graph/objects_*")]


@pytest.mark.parametrize("halving", [None, {"least": 1, "finalists": 2}])
@pytest.mark.slow
def test_only_the_best_run_of_a_sweep_predicts_new_data(project, halving):
    new = {"split": "predict", "raw": "test.h5", "voxel_size": [4, 4]}
    project.change(datasets={"new": new})
    project.change(sweep={"grid": {"training.optimizer.lr": [1e-9, 1e-3, 0.02]}, "halving": halving})
    assert halving or pending(project)["predict"] == 3 * 2 + 1
    project.run_halving()

    def predicting():
        return [run.name for run in project.runs if (run / "predictions/new.zarr").exists()]

    assert predicting() == [project.leaderboard[0]["run"]]
    assert not pending(project)
    project.change(sweep={"predict": "all"}).run_halving()
    assert len(predicting()) == (2 if halving else 3)


@pytest.mark.slow
def test_snakemake_asks_only_for_the_best_run_and_then_applies_it(project):
    new = {"split": "predict", "raw": "test.h5", "voxel_size": [4, 4]}
    project.change(datasets={"new": new}, sweep={"seeds": 2}, prediction={"keep": []})
    assert rules_run(project.snakemake("train"))["predict_dataset"] == 0
    # Both runs and their ensemble predict the validation and the test data, and only the ensemble the new data.
    assert rules_run(project.snakemake())["predict_dataset"] == 3 * 2 + 1
    assert not rules_run(project.snakemake())

    settings = {"name": "applied", "model": {"from": "results/tiny/model"}, "datasets": {"new": new}}
    project.config.write_text(yaml.safe_dump(settings))
    done = project.snakemake()
    assert rules_run(done) == Counter(adopt_model=1, predict_dataset=1, segment_dataset=1, write_report=1)
    (ours, theirs) = (zarr.open_array(path)[...] for path in project.results.glob("*/runs/*/*/new.zarr/segmentation/0"))
    np.testing.assert_array_equal(ours, theirs)
    assert "Segmentations:   results/applied/runs/" in done.stdout


def test_of_a_large_image_only_the_crop_is_copied_and_nothing_else_changes(tmp_path, monkeypatch):
    """The image is darker around the crop, so scaling by the crop's own range would show."""

    def trained_on_a_crop(folder):
        project = Project.create(tmp_path / folder)
        wide = np.pad(RAW, ((0, 0), (400, 400)), "symmetric")
        wide[:, :300] //= 3
        tifffile.imwrite(project.folder / "wide.tif", wide)
        tifffile.imwrite(project.folder / "crop.tif", LABELS[20:70, 40:120].astype(np.uint16))
        crop = {"raw": "wide.tif", "labels": {"path": "crop.tif", "offset": [80, 1760]}}
        project.change(datasets={"cells": crop, "unseen": None}, prediction={"rounded": False}).run_stages(
            until="predict"
        )
        (raw,) = project.results.glob("data/raw-*")
        prediction = zarr.open_array(project.run / "predictions/cells_validation.zarr/prediction/0")[...]
        return zarr.open_array(raw / "0").shape, project.run.name, [row["loss"] for row in project.history], prediction

    whole = trained_on_a_crop("whole")
    monkeypatch.setattr(grid, "LARGEST_COPIED_WHOLE", 0)
    monkeypatch.setattr(plan, "LARGEST_READ_WHOLE", 0)
    monkeypatch.setitem(grid.EXCERPT_CONTEXT, 2, 40)
    excerpt = trained_on_a_crop("excerpt")
    assert (whole[0], excerpt[0]) == ((96, 960), (96, 160))
    np.testing.assert_equal(excerpt[1:], whole[1:])


def test_check_estimates_a_teravoxel(project):
    zarr.create_array("huge.zarr", shape=(10**6, 10**6), dtype="u1", chunks=(4096, 4096))
    project.change(datasets={"new": {"split": "predict", "raw": "huge.zarr", "voxel_size": [4, 4]}})
    said = summarise(project.change(jobs={"most": 20}).plan())
    assert re.search(r"Estimate: [23],\d00 core-hours and 3.3 TB of disk", said)
