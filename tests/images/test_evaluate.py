import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zarr
from items import decoded
from projects import write_h5
from skimage.metrics import variation_of_information

from voxmill.images.model_details import stored_task
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor, predict_dataset
from voxmill.images.score import score_results
from voxmill.images.segment import segment_dataset
from voxmill.images.tune import tune_decoder
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.delivery import move_into
from voxmill.pipeline.folders import ResultsFolder
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


def result(project, dataset, kind):
    return zarr.open_array(project.run / f"predictions/{dataset}.zarr/{kind}/0", mode="r")[:]


def read(project, name):
    return json.loads((project.run / name).read_text())


def test_scores_are_of_the_stored_segmentation_inside_mask_and_region(project):
    mask = np.random.default_rng(0).random((45, 80)) < 0.7
    write_h5("mask.h5", mask=mask * 255)
    project.change(datasets={"unseen": {"mask": "mask.h5", "region": {"x": [10, 70]}}}, training={"iterations": 60})
    project.run_stages(until="score")
    truth = (tissue((45, 80), seed=1)[1] * mask)[:, 10:70].astype(int)
    split, merge = variation_of_information(
        truth, result(project, "unseen", "segmentation").astype(int), ignore_labels=[0]
    )
    scores = read(project, "metrics.json")["unseen"]
    assert (scores["voi_split"], scores["voi_merge"]) == pytest.approx((split, merge))
    image = zarr.open_group(project.run / "predictions/unseen.zarr/segmentation", mode="r").attrs["ome"]["multiscales"][
        0
    ]
    assert image["datasets"][0]["coordinateTransformations"][1]["translation"] == [0, 40]


def test_the_decoder_is_the_best_on_validation_data(project):
    project.change(task={"decoder": {"short_bias": [0.99, 0.5, 0.98]}}, training={"iterations": 150}).run_stages()
    tuned = read(project, "decoder.json")
    assert tuned["chosen"]["short_bias"] == 0.5
    assert read(project, "metrics.json")["cells_validation"]["voi"] == pytest.approx(
        min(c["voi"] for c in tuned["candidates"])
    )


def test_the_model_file_alone_gives_the_runs_results(project, tmp_path):
    project.change(
        datasets={"new": {"split": "predict", "raw": "test.h5", "voxel_size": [4, 4]}}, prediction={"block": [10, 14]}
    )
    project.run_stages()
    predictor = ImagePredictor(
        SavedModel.load(shutil.copy(project.run / "model.pt", tmp_path / "alone.pt")), torch.device("cpu")
    )
    with h5py.File("test.h5") as file:
        raw = Volume.of(file["raw"][:], Geometry("yx", (4, 4), (0, 0)))
    prediction = predictor._predict_block(predictor.inputs({"raw": raw}), Box((0, 0), (46, 80)), raw.box)
    np.testing.assert_allclose(prediction, result(project, "new", "prediction"), atol=1 / 512 + 1e-5)
    segments = decoded(predictor.task, result(project, "new", "prediction"))
    np.testing.assert_array_equal(segments, result(project, "new", "segmentation"))
    assert set(read(project, "metrics.json")) == {"cells_validation", "unseen"}


def test_a_saved_model_is_evaluated_into_any_folder_without_its_run(finished, tmp_path):
    plan = finished.plan()
    context = JobContext.of(plan, next(job for job in plan.jobs if job.startswith("score")), 1)
    prepared, task, settings = context.prepared, context.settings.task, context.settings.prediction
    model, scores = SavedModel.load(Path(shutil.copy(finished.run / "model.pt", tmp_path))), context.folder.scores()
    shutil.rmtree(finished.results / "tiny")
    output, datasets = ResultsFolder(tmp_path / "elsewhere"), prepared.of_splits("validation", "test")

    for dataset in datasets:
        phases = Phases(tmp_path / "predict" / dataset.name)
        predict_dataset(model, prepared, dataset, output, phases, settings, {"": "any"}, device="cpu", step=1 / 256)
        move_into(phases.draft, output.predictions(dataset.name))
    assert tune_decoder(model, task, prepared, output).task == model.task
    for dataset in datasets:
        phases = Phases(tmp_path / "segment" / dataset.name)
        drafts, _ = segment_dataset(stored_task(model.task), prepared, dataset, output, phases, settings, {"": "any"})
        for draft, place in drafts.items():
            move_into(draft, place)
    score_results(task, prepared, output, Phases(tmp_path / "score"))
    assert output.scores() == scores
    assert not (finished.results / "tiny").exists()
