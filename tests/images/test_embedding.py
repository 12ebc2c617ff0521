"""The embedding task, from files to results."""

import base64
import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import yaozarrs
import zarr
from ctc_metrics import evaluate_sequence
from PIL import Image
from projects import Project, assert_same_training, write_h5
from videos import dividing, imaged, perfect_clips, write_frames, write_truth

from voxmill.cli import main
from voxmill.files import read_json
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor
from voxmill.io import store
from voxmill.pipeline.folders import RunFolder
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.box import Box
from voxmill.volumes.volume import Volume

LABELS, PARENTS = dividing()
DECODER = {"foreground": 0.5, "seediness": [0.5, 0.2], "recentre": 3, "min_size": 10, "lasting": 2, "distance": [0, 8]}


def tracking(folder):
    """Three videos in the layout of the Cell Tracking Challenge."""
    project = Project.create(folder).change(datasets=None, task=None)
    for number, (name, split) in enumerate({"cells": "train", "held": "validation", "unseen": "test"}.items()):
        labels = LABELS[:, :, ::-1] if split == "test" else LABELS
        write_frames(folder / f"0{number}", "t", imaged(labels, number))
        write_truth(folder / f"0{number}_GT", labels, PARENTS)
        project.change(datasets={name: {"split": split, "raw": f"0{number}", "labels": f"0{number}_GT/TRA"}})
    return project.change(task={"kind": "embedding", "decoder": DECODER}, training={"patch": [4, 24, 24]})


@pytest.fixture
def video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tracking(tmp_path)


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    project = tracking(tmp_path_factory.mktemp("tracked")).change(model={"width": 8}, prediction={"export": "ctc"})
    training = {"iterations": 300, "validate_every": 150, "checkpoint_every": 999, "warmup": 10, "favour_rare": 1}
    project.change(training=training | {"optimizer": {"lr": 0.02}, "score_every": 150}).run_stages()
    return project


@pytest.fixture(scope="module")
def perfect(tracked, tmp_path_factory):
    """With the predictions of a perfect network, since so short a training may miss the division."""
    project = tracked.copy(tmp_path_factory.mktemp("perfect") / "copy")
    for dataset, labels in {"held": LABELS, "unseen": LABELS[:, :, ::-1]}.items():
        stored = zarr.open_array(project.run / f"predictions/{dataset}.zarr/prediction/0", mode="r+")
        stored[...] = perfect_clips(labels, 4).volume.read().swapaxes(0, 1)
        # Otherwise the edit would be seen, and the prediction made anew.
        (project.run / f".written/predict-{dataset}.json").unlink()
        shutil.rmtree(project.run / f"predictions/{dataset}.zarr/segmentation")
    project.change(task={"decoder": {"seediness": 0.5}}).run_stages()
    return project


def result(project, kind, dataset="unseen"):
    return store.open_image(project.run / f"predictions/{dataset}.zarr/{kind}")


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_it_learns_to_track_and_scores_as_the_challenge_does(tracked):
    ours = read_json(tracked.run / "metrics.json")["unseen"]
    assert ours["tra"] > 0.8
    assert ours["seg"] > 0.8
    folders = tracked.run / "predictions/unseen.ctc", tracked.folder / "02_GT"
    theirs = evaluate_sequence(*map(str, folders), ["Valid", "SEG", "DET", "TRA"], threads=1)
    assert [ours[name] for name in ("seg", "det", "tra")] == pytest.approx([theirs[n] for n in ("SEG", "DET", "TRA")])
    assert {"lovasz", "smoothness", "seediness", "foreground"} < set(tracked.history[0])


def test_the_table_follows_the_stack(perfect):
    stack, table = result(perfect, "segmentation").read(), rows(perfect.run / "predictions/unseen.tracks.csv")
    assert list(table[0])[:5] == ["track_id", "t", "y", "x", "parent"]
    assert len(table) == sum(len(np.unique(frame)) - 1 for frame in stack)
    for row in table:
        centre = np.argwhere(stack[int(row["t"])] == int(row["track_id"])).mean(axis=0)
        assert [float(row["y"]), float(row["x"])] == pytest.approx(centre)
    parents = {int(row["track_id"]): int(row["parent"]) for row in table if row["parent"] != "0"}
    assert parents == store.read_parents(perfect.run / "predictions/unseen.zarr/segmentation")
    assert len(parents) == 2
    assert {read_json(perfect.run / "metrics.json")["unseen"][name] for name in ("tra", "seg", "division_f1")} == {1}
    for kind in ("prediction", "segmentation"):
        yaozarrs.validate_zarr_store(str(perfect.run / f"predictions/unseen.zarr/{kind}"))


@pytest.mark.slow
def test_napari_takes_the_table_as_the_manual_says(perfect):
    pytest.importorskip("napari")
    manual = (Path(__file__).parents[2] / "docs/explanation/embeddings.md").read_text()
    recipe = manual.split("```python\n")[-1].partition("```")[0]
    code = recipe.replace("napari.Viewer()", "napari.components.ViewerModel()").replace("napari.run()", "")
    shown = "print([type(layer).__name__ for layer in viewer.layers], len(viewer.layers[-1].graph))"
    code = f"import napari.components\n{code}\n{shown}"
    said = subprocess.run([sys.executable, "-c", code], cwd=perfect.run, capture_output=True, text=True)
    assert said.stdout.strip() == "['Labels', 'Tracks'] 2", said.stderr


def test_the_report_has_an_animation(tracked):
    with Image.open(tracked.run / "overlays/unseen.webp") as animation:
        assert animation.n_frames == len(LABELS)
    embedded = base64.b64encode((tracked.run / "overlays/unseen.webp").read_bytes()).decode()
    assert embedded in (tracked.results / "tiny/report.html").read_text()


@pytest.mark.parametrize("mirrors", [False, True])
def test_tiles_change_nothing_and_each_clip_is_seen_alone(tracked, mirrors):
    predictor, stored = (
        ImagePredictor(SavedModel.load(tracked.run / "model.pt"), torch.device("cpu")),
        result(tracked, "prediction"),
    )
    raw = Volume.of(imaged(LABELS[:, :, ::-1], 2), stored.geometry)
    inputs = predictor.inputs({"raw": raw})
    whole, part = predictor.predict(inputs, raw.box, None, mirrors), Box((3, 5, 9), raw.shape)
    tiled = predictor.predict(inputs, part, [3, 24, 32], mirrors)
    np.testing.assert_allclose(tiled, whole[part.index], atol=1e-4)
    for layer, first in enumerate([4, 6]):
        clip = Box((first, 0, 0), (first + 4, 40, 56))
        alone = predictor._predict_block(inputs, clip, clip, mirrors)
        np.testing.assert_allclose(whole[8 * layer : 8 * layer + 8, first : first + 4], alone, atol=1e-4)
    # Offsets that were averaged without turning back would cancel.
    inside = stored.read()[7] > 0.5
    assert all(np.corrcoef(whole[axis, inside], stored.read()[axis, inside])[0, 1] > 0.5 for axis in (1, 2))


def test_predict_gives_the_same_tracks(tracked, tmp_path):
    main(["predict", str(tracked.run), str(tracked.folder / "02"), str(tmp_path / "02_RES")])
    for file in (tracked.run / "predictions/unseen.ctc").iterdir():
        assert (tmp_path / "02_RES" / file.name).read_bytes() == file.read_bytes()
    assert rows(tmp_path / "02_RES.tracks.csv") == rows(tracked.run / "predictions/unseen.tracks.csv")


def test_predict_takes_a_plain_stack_for_a_video_and_follows_its_bleaching(tracked, tmp_path):
    bleaching = 200 * 0.7 ** np.arange(len(LABELS))[:, None, None]
    tifffile.imwrite(tmp_path / "new.tif", (imaged(LABELS[:, :, ::-1], 2) * bleaching).astype(np.float32))
    main(["predict", str(tracked.run), str(tmp_path / "new.tif"), str(tmp_path / "out.zarr")])
    assert store.open_image(tmp_path / "out.zarr/segmentation").geometry.axes == "tyx"
    found = store.open_image(tmp_path / "out.zarr/segmentation").read()
    np.testing.assert_array_equal(found, result(tracked, "segmentation").read())


def test_another_lineage_retrains_nothing(perfect, tmp_path):
    project = perfect.copy(tmp_path / "copy")
    for number in range(3):
        write_truth(project.folder / f"0{number}_GT", LABELS[:, :, ::-1] if number == 2 else LABELS, {})
    assert project.run_stages() == {"statistics": 3, "tune": 1, "segment": 2, "export": 2, "score": 1, "report": 1}
    assert read_json(project.run / "decoder.json")["chosen"]["distance"] == 0


@pytest.mark.slow
def test_folders_of_colour_frames_with_palette_masks(video):
    for name, labels in {"bear": LABELS, "car.turn": LABELS[:9, :32], "dog": LABELS[::-1]}.items():
        for kind in ("images", "masks"):
            (video.folder / kind / name).mkdir(parents=True)
        for number, (ids, grey) in enumerate(zip(labels, imaged(labels))):
            Image.fromarray(np.dstack([grey, grey // 2, 255 - grey])).save(f"images/{name}/{number:05}.jpg")
            mask = Image.fromarray(np.where(grey < 30, 255, ids).astype(np.uint8))
            mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
            mask.save(f"masks/{name}/{number:05}.png")
    cells = {"raw": "images/*/*.jpg", "labels": {"path": "masks/*/*.png", "ignore": 255}, "axes": "tyx"}
    video.change(datasets=None).change(datasets={"cells": cells}, prediction={"export": "ctc"})
    video.change(training={"augment": {"frame_stride": [1, 2]}}).run_stages()
    (run,) = video.plan().runs.values()
    assert [(item.name, item.region.shape) for item in run.datasets["cells"].items] == [
        ("bear", (12, 40, 56)),
        ("car.turn", (9, 32, 56)),
    ]
    assert run.first_item.inputs["raw"].layout.channels == 3
    assert (video.run / "predictions/cells_validation.ctc/dog/mask011.tif").exists()


@pytest.mark.parametrize("shape", [(45, 80), (16, 40, 50)])
def test_images_and_volumes_give_objects(project, shape):
    for seed, name in enumerate(["train", "test"]):
        raw, labels = tissue(shape, seed)
        write_h5(f"{name}.h5", raw=raw)
        write_h5(f"{name}-labels.h5", labels=labels)
    size = {"voxel_size": [8, 4, 4][-len(shape) :]}
    task = {"kind": "embedding", "free_stds": [0.3], "decoder": {"foreground": 0, "seediness": 0}}
    project.change(task=None).change(
        task=task, datasets={"cells": size, "unseen": size}, training={"patch": [8] * len(shape)}
    )
    project.run_stages(until="preview")
    project.run_stages()
    assert result(project, "prediction").read().shape == (2 * len(shape) + 3, *shape)
    assert len(rows(project.run / "predictions/unseen.objects.csv")) == result(project, "segmentation").read().max() > 0
    assert {"ap50", "voi"} < set(read_json(project.run / "metrics.json")["unseen"])


@pytest.mark.slow
def test_a_class_head(video):
    bright = np.isin(LABELS, [2, 6])
    for number, name in enumerate(["cells", "held", "unseen"]):
        flip = (..., slice(None, None, -1 if name == "unseen" else 1))
        write_frames(
            video.folder / f"0{number}", "t", (imaged(LABELS, number) // 2 + 120 * bright).astype(np.uint8)[flip]
        )
        write_h5(f"{name}.h5", bright=bright[flip], dim=((LABELS != 0) & ~bright)[flip])
        video.change(datasets={name: {"classes": {own: f"{name}.h5/{own}" for own in ("bright", "dim")}}})
    assert "task.classes has none" in video.refusal()
    training = {
        "iterations": 250,
        "validate_every": 125,
        "checkpoint_every": 999,
        "batch_size": 6,
        "patch": [2, 24, 24],
    }
    video.change(task={"classes": ["dim", "bright"]}, model={"width": 8}, prediction={"export": ["ctc", "tiff"]})
    video.change(training=training | {"optimizer": {"lr": 0.02}, "augment": {"rotate": 30}}).run_stages()
    scores = read_json(video.run / "metrics.json")["unseen"]
    assert min(scores["det/dim"], scores["det/bright"]) > 0.6
    assert {row["class"] for row in rows(video.run / "predictions/unseen.tracks.csv")} == {"dim", "bright"}


def test_short_clips_and_then_longer_ones_with_the_encoder_frozen(video):
    video.change(model={"kind": "resnet18", "depth": 1}, training={"patch": [2, 16, 16], "precision": "bf16"}).train()
    first = torch.load(shutil.move(video.run / "model.pt", "first.pt"), weights_only=True)["model_state_dict"]
    shutil.rmtree(video.run)
    video.change(training={"patch": [6, 16, 16], "init_from": "first.pt", "freeze": "encoder"}).train()
    second = video.checkpoint(6)["model_state_dict"]
    assert {name.partition(".")[0] for name in first if not torch.equal(first[name], second[name])} == {"decoder"}


def test_a_resumed_run_is_the_same(tmp_path):
    straight, resumed = (tracking(tmp_path / name) for name in ("straight", "resumed"))
    resumed.change(training={"iterations": 4}).train().change(training={"iterations": 6}).train()
    assert_same_training(straight.train(), resumed)


def test_tracks_are_scored_during_training_as_they_are_after_it(tracked):
    during = tracked.history[tracked.record["best_iteration"] - 1]["validation_op_ctb"]
    assert 0 < RunFolder(tracked.run).scores()["held/op_ctb"] == pytest.approx(during, rel=1e-5)


@pytest.mark.slow
def test_two_processes_when_one_has_no_instance(tmp_path):
    one, two = (tracking(tmp_path / name).with_own_code("Clipwise") for name in ("one", "two"))
    for project in (one, two):
        project.change(training={"iterations": 30, "patch": [2, 8, 8], "batch_size": 2, "favour_rare": 0})
    one.change(training={"accumulate": 2}).train()
    trainer = two.change(training={"devices": 2}).trainer()
    assert trainer.wait(300) == 0, two.said
    terms = [row["lovasz"] for row in two.history]
    assert 0 in terms
    assert any(terms)
    torch.testing.assert_close(
        *(project.checkpoint(30)["model_state_dict"] for project in (one, two)), atol=1e-4, rtol=0
    )


def test_a_model_with_the_wrong_number_of_channels(video, capsys):
    said = video.with_own_code("Clipwise", out_channels=5).failure(capsys)
    assert "the task needs 8 channels of floats: offset t, offset y, offset x, bandwidth t" in said
    assert not video.history


@pytest.mark.parametrize(
    ("kept", "placed", "message"),
    [
        (range(0, 12, 4), {"offset": [0, 0]}, "are numbered in other steps than 00/t000.tif"),
        (range(4, 12), {"offset": [0, 0]}, "are numbered from another start than 00/t000.tif"),
        (range(11), {}, "it has 11 frames, and raw has 12."),
    ],
)
def test_labels_of_some_frames_are_not_laid_on_others(video, kept, placed, message):
    for frame in set(range(12)) - set(kept):
        Path(f"00_GT/SEG/man_seg{frame:03}.tif").unlink()
    Path("00_GT/SEG").rename("outlines")
    cells = {"labels": {"path": "outlines"} | placed, "axes": "tyx"}
    assert message in video.change(datasets={"cells": cells}).refusal()


def test_frames_of_different_sizes_and_a_gap(video):
    tifffile.imwrite("00/t003.tif", np.zeros((40, 50), np.uint8))
    assert "t003.tif has 40×50 of uint8, but t000.tif has 40×56 of uint8. Save all frames alike" in video.refusal()
    Path("00/t003.tif").unlink()
    assert "a frame is missing between t002.tif and t004.tif" in video.refusal()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"patch": [16, 24, 24]}}, "a clip of 16 frames is longer than the 12 that"),
        ({"training": {"augment": {"frame_stride": 4}}}, "which spans 13 with a frame_stride of 4, is longer"),
        ({"task": {"scale": 0.5}}, "task.scale: 0.5 is 0.5 voxels"),
        ({"task": {"classes": ["a"]}}, "datasets.cells.classes: it has none, and task.classes has a."),
        ({"datasets": {"cells": {"lineage": "none.txt"}}}, "datasets.cells.lineage: none.txt is no file."),
        ({"model": {"pretrained": "a.pt"}}, "model.pretrained: this is for resnet18"),
        (
            {"model": {"kind": "resnet18", "pretrained": "weights/a.pt"}},
            "model.pretrained: weights/a.pt does not exist.",
        ),
        ({"model": {"kind": "resnet18", "depth": 5}}, "a ResNet has 4 stages"),
        ({"model": {"kind": "resnet18", "depth": 3}}, "such as [4, 32, 32]"),
    ],
)
def test_refusals_of_videos(video, change, message):
    assert message in video.change(**change).refusal()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": {"time_scale": 2}}, "task.time_scale: these data have no time."),
        ({"task": {"decoder": {"distance": 2}}}, "task.decoder.distance: these data have no time."),
        ({"training": {"augment": {"frame_stride": 2}}}, "frame_stride: these data have no time."),
        ({"prediction": {"export": "ctc"}}, "ctc is for tracks"),
        ({"datasets": {"cells": {"lineage": "a.txt"}}}, "lineage: these data have no time."),
    ],
)
def test_refusals_of_images(project, change, message):
    assert message in project.change(task=None).change(task={"kind": "embedding"}).change(**change).refusal()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 5 0\n3 6 11\n", 'line 2: "3 6 11" is not four whole numbers.'),
        ("1 0 5 0\n1 6 11 0\n", "track 1 occurs twice"),
        ("\n", "man_track.txt is empty."),
        ("1 5 0 0\n", "track 1 ends before it begins"),
        ("3 6 11 1\n", "the parent 1 of track 3 has no line"),
        ("1 0 6 0\n3 6 11 1\n", "the parent 1 of track 3 has not ended when it begins"),
    ],
)
def test_a_faulty_lineage(video, text, message):
    Path("00_GT/TRA/man_track.txt").write_text(text)
    assert message in video.refusal()
    assert (
        video.change(task=None).change(task={"kind": "affinities"}, axes="tyx", training={"patch": [16, 8, 8]}).plan()
    )


def test_a_foreign_lineage_is_refused_before_training(video, capsys):
    Path("02_GT/TRA/man_track.txt").write_text("1 0 2 0\n2 0 11 0\n5 0 2 0")
    assert "02_GT/TRA/man_track.txt has no track 1 in frame 3" in video.failure(capsys)


def test_validation_without_any_class_is_decoded(video):
    write_h5("classes.h5", all=LABELS > 0, none=LABELS > 99)
    for name, array in {"cells": "all", "held": "none", "unseen": "all"}.items():
        video.change(datasets={name: {"classes": {"a": f"classes.h5/{array}"}}})
    assert video.change(task={"classes": "a"}).run_stages(until="score")["score"] == 1


def test_the_default_clip_fits_the_shortest_video_but_has_two_frames(video):
    video.change(training={"patch": None}, datasets={"cells": {"region": {"t": [0, 3]}}}).run_stages(until="configure")
    (configuration,) = video.results.glob("data/configuration-*.json")
    derived = read_json(configuration)["derived"]["training.patch"]
    assert (derived["value"][0], "too short for longer clips" in derived["reason"]) == (3, True)
    shutil.rmtree(video.results)
    assert "a clip of 2 frames" in video.change(training={"augment": {"frame_stride": 3}}).refusal()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_lineage_as_it_is_really_saved(video, encoding):
    Path("own.csv").write_text('1,0,5,0\r\n\r\n3\t6\t11\t1 \r\n4; 6.0; 1.1e+01; "1"', encoding)
    (run,) = video.change(datasets={"cells": {"lineage": "own.csv"}}).plan().runs.values()
    assert run.first_item.parents == PARENTS


def test_a_lineage_in_another_encoding_is_refused_with_the_way_out(video):
    Path("own.csv").write_text("1,0,5,0", "utf-16")
    assert "own.csv is no text in UTF-8" in video.change(datasets={"cells": {"lineage": "own.csv"}}).refusal()
