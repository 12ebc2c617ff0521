"""`voxmill predict` on a folder: all cores, interruptions, and files that are bad."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile
import torch
import zarr
from projects import wait_for

import voxmill
from voxmill.cli import main
from voxmill.images import predict_files
from voxmill.images.apply import Application
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor
from voxmill.volumes import tiling

IMAGES = [tissue((40, 48), seed)[0] for seed in range(5)]
READERS = {
    "out.tif": lambda name: tifffile.imread(f"out.tif/{name}.tif"),
    "out.zarr": lambda name: zarr.open_array(f"out.zarr/{name}/segmentation/0", mode="r")[...],
    "out.h5": lambda name: h5py.File("out.h5")[f"{name}/segmentation"][...],
}


@pytest.fixture
def predict(trained, tmp_path, monkeypatch):
    """Applies the model to the folder `images`. Its `applied` are the names of the images that were worked on."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for number, image in enumerate(IMAGES):
        tifffile.imwrite(f"images/{number}.tif", image)

    def predict(*arguments, source="images"):
        predict.applied.clear()
        main(["predict", str(trained.run), source, *arguments])

    def noting(application, segment=Application.segment):
        predict.applied.append(application.new.image.name)
        if len(predict.applied) == predict.interrupt_at:
            raise KeyboardInterrupt
        return segment(application)

    predict.applied = []
    predict.interrupt_at = None
    monkeypatch.setattr(Application, "segment", noting)
    return predict


def assert_complete(trained, output):
    expected = voxmill.load(trained.run).predict(IMAGES)
    for number, ids in enumerate(expected):
        np.testing.assert_array_equal(READERS[output](number), ids)
    assert pd.read_csv("out.counts.csv").objects.tolist() == [ids.max() for ids in expected]
    assert {path.name for path in Path().iterdir()} == {"images", output, "out.objects.csv", "out.counts.csv"}


@pytest.mark.parametrize("output", READERS)
def test_the_same_command_carries_on(trained, predict, output):
    predict.interrupt_at = 4
    with pytest.raises(SystemExit):
        predict(output)
    predict.interrupt_at = None
    os.utime("images/1.tif", (0, 0))
    predict(output)
    assert predict.applied == ["1", "3", "4"]
    assert_complete(trained, output)


def test_another_command_does_not_take_the_unfinished_output_for_its_own(predict):
    predict.interrupt_at = 3
    with pytest.raises(SystemExit):
        predict("out.tif")
    predict.interrupt_at = None
    with pytest.raises(SystemExit, match=r"out\.tif exists"):
        predict("out.tif", "--mirrors")
    predict("out.tif", "--mirrors", "--overwrite")
    assert len(predict.applied) == len(IMAGES)


@pytest.mark.parametrize("output", READERS)
def test_bad_files_cost_only_themselves(trained, predict, output):
    Path("images/0.tif").write_bytes(b"no TIFF")
    tifffile.imwrite("images/2.tif", IMAGES[2] * np.nan)
    with pytest.raises(SystemExit, match=r"(?s)0.tif cannot be read.*2.tif.*NaN.*3 of 5 images are in out"):
        predict(output)
    assert pd.read_csv("out.counts.csv").image.tolist() == [1, 3, 4]
    for number in (0, 2):
        tifffile.imwrite(f"images/{number}.tif", IMAGES[number])
    predict(output)
    assert predict.applied == ["0", "2"]
    assert_complete(trained, output)


@pytest.mark.parametrize("edited", ["out.tif/1.tif", "out.counts.csv"])
def test_carrying_on_replaces_nothing_that_was_edited(predict, edited):
    Path("images/0.tif").write_bytes(b"no TIFF")
    with pytest.raises(SystemExit):
        predict("out.tif")
    Path("images/0.tif").unlink()
    os.utime("images/1.tif", (0, 0))
    Path(edited).write_text("mine")
    with pytest.raises(SystemExit, match=f"{edited} has changed since voxmill wrote it"):
        predict("out.tif")
    assert Path(edited).read_text() == "mine"
    predict("out.tif", "--overwrite")
    assert predict.applied == ["1"]


@pytest.mark.parametrize("output", READERS)
def test_overwriting_leaves_no_earlier_result_of_an_image_that_fails(predict, output):
    predict(output)
    Path("images/4.tif").unlink()
    Path("images/1.tif").write_bytes(b"no TIFF")
    with pytest.raises(SystemExit):
        predict(output, "--overwrite")
    with pytest.raises((FileNotFoundError, KeyError)):
        READERS[output](1)
    assert READERS[output](4).any()


@pytest.mark.parametrize("platform", ["linux", "darwin"], ids=["processes", "threads"])
def test_several_workers_give_the_same(trained, predict, monkeypatch, platform):
    monkeypatch.setattr(predict_files, "sys", type("System", (), {"platform": platform}))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    predict("out.zarr")
    assert len(predict.applied) == (0 if platform == "linux" else len(IMAGES))
    assert_complete(trained, "out.zarr")


def test_a_large_image_carries_on_by_blocks(trained, predict, monkeypatch):
    monkeypatch.setattr(predict_files, "VALUES_IN_MEMORY", 0)
    monkeypatch.setitem(tiling.CHUNK, "yx", (16, 16))
    monkeypatch.setitem(tiling.BLOCK, "yx", (32, 32))
    boxes = []

    def failing_once(predictor, inputs, box, *rest, predict_box=ImagePredictor.predict):
        boxes.append(box)
        if len(boxes) == 3:
            raise KeyboardInterrupt
        return predict_box(predictor, inputs, box, *rest)

    monkeypatch.setattr(ImagePredictor, "predict", failing_once)
    with pytest.raises(SystemExit):
        predict("out.tif", source="images/0.tif")
    assert not Path("out.tif").exists()
    predict("out.tif", source="images/0.tif")
    assert (len(boxes), len(set(boxes))) == (5, 4)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), voxmill.load(trained.run).predict(IMAGES[0]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(trained, predict, number):
    for copy in range(5, 600):
        os.link("images/0.tif", f"images/{copy}.tif")
    command = [
        sys.executable,
        "-c",
        "from voxmill.cli import main; main()",
        "predict",
        trained.run,
        "images",
        "out.tif",
    ]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, stderr=subprocess.PIPE) as process:
        wait_for(lambda: len(list(Path().glob("out.tif/*"))) > 5)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert len(workers) == 2
    wait_for(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers), 10)
    predict("out.tif")
    assert 0 < len(predict.applied) < 596
    assert len(pd.read_csv("out.counts.csv")) == len(list(Path("out.tif").iterdir())) == 600
