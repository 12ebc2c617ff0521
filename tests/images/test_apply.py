"""`voxmill predict`, with a run that was copied alone to an empty folder."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
import yaozarrs
import zarr
from PIL import Image
from projects import write_h5

from voxmill.cli import main
from voxmill.images.phantom import tissue
from voxmill.io import export, store
from voxmill.io.readers import ArrayLocation
from voxmill.metrics.instances import dense_scores
from voxmill.models.unet import UNet
from voxmill.targets import affinities
from voxmill.tasks.affinities import Affinities
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps
from voxmill.volumes.volume import Volume

RAW, LABELS = tissue((45, 80), seed=1)


@pytest.fixture
def elsewhere(trained, tmp_path, monkeypatch):
    """Returns the run's own results for the image `new.tif`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.run, "my run")
    tifffile.imwrite("new.tif", RAW)
    return {kind: read(trained.run / f"predictions/unseen.zarr/{kind}") for kind in ("prediction", "segmentation")}


def read(path):
    return zarr.open_array(Path(path, "0"), mode="r")[:]


def predict(*arguments):
    main(["predict", *arguments])


def test_a_run_alone_segments_a_tiff(elsewhere, capsys):
    predict("my run", "new.tif", "out/segments.TIF")
    with ArrayLocation((Path("out/segments.TIF"),)).open() as stored:
        np.testing.assert_array_equal(stored.data[:], elsewhere["segmentation"])
        assert (stored.voxel_size, stored.unit, stored.data.dtype) == ((4, 4), "nm", np.uint16)
    said = capsys.readouterr().err
    assert "taken to be the model's 4×4 nm" in said
    assert "%|" not in said, "a progress bar is only for a terminal"
    assert {file.name for file in Path("out").iterdir()} == {
        "segments.TIF",
        "segments.objects.csv",
        "segments.counts.csv",
    }


def test_the_model_file_alone_segments_a_collection_to_hdf5(elsewhere):
    Path("images").mkdir()
    Image.fromarray(RAW).convert("RGB").save("images/1.png")
    Image.fromarray(RAW[:20]).save("images/2.png")
    predict(shutil.move("my run/model.pt", "alone.pt"), "images", "out.h5", "--rounded")
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["1/prediction"], elsewhere["prediction"])
        assert file["2/segmentation"].shape == (20, 80)
        assert list(file["2/segmentation"].attrs["resolution"]) == [4, 4]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_another_voxel_size_is_resampled_there_and_back_to_valid_ome_zarr(elsewhere, zarr_format):
    def finer(values):
        return values.repeat(4, 0).repeat(4, 1)

    write_h5("fine.h5", {"element_size_um": [0.001, 0.001], "offset": [2, 0]}, raw=finer(RAW))
    predict("my run", "fine.h5", "out.zarr", "--zarr-format", str(zarr_format))
    scores = [
        dense_scores(Overlaps.of(finer(LABELS), found))[2]
        for found in (read("out.zarr/segmentation"), finer(elsewhere["segmentation"]))
    ]
    assert scores[0] < scores[1] + 0.4 < 1

    for kind in ("prediction", "segmentation"):
        yaozarrs.validate_zarr_store(f"out.zarr/{kind}")
        group = zarr.open_group(f"out.zarr/{kind}", mode="r")
        assert group.metadata.zarr_format == zarr_format
        assert [array.shape[-2:] for _, array in sorted(group.arrays())] == [(180, 320), (90, 160), (45, 80)]
    (scales,) = group.attrs.get("ome", group.attrs)["multiscales"]
    assert scales["axes"][0]["unit"] == "micrometer"
    scale, translation = scales["datasets"][2]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([0.004, 0.004], pytest.approx([2.0015, 0.0015]))
    assert set(np.unique(group["2"])) <= set(np.unique(group["0"]))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("axes", ["zyx", "tyx"])
def test_volumes_and_videos_are_valid_ome_zarr_too(tmp_path, zarr_format, axes):
    values = np.random.default_rng(0).random((2, 3, 140, 130), np.float32)
    image = store.create_image(tmp_path, values.shape, values.dtype, Geometry(axes, (1, 1, 1), (0, 0, 0)), zarr_format)
    image.write(image.box, values)
    store.create_scales(tmp_path)
    yaozarrs.validate_zarr_store(str(tmp_path))
    assert zarr.open_array(tmp_path / "1").shape == {"zyx": (2, 2, 70, 65), "tyx": (3, 2, 70, 65)}[axes]
    np.testing.assert_array_equal(store.open_image(tmp_path).read(), values)


@pytest.mark.parametrize("largest", [255, 2**16, 2**32, 2**64 - 1])
def test_ids_never_wrap_in_a_tiff(tmp_path, largest):
    ids = np.full((3, 4, 3), largest, np.uint64)
    export.write_tiff(tmp_path / "a.tif", Volume.of(ids, Geometry("zyx", (2, 1, 1), (0, 0, 0), "um")))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), ids)


@pytest.mark.parametrize("mirrored", [(False, True), (True, False), (True, True)])
def test_affinities_of_a_mirror_image_are_turned_back(mirrored):
    task, turn = Affinities(kind="affinities", offsets=[[1, 0], [0, -4], [2, 3]]), FlipTranspose((0, 1), mirrored)
    flipped_back = turn.apply(affinities(turn.apply(LABELS), task.edges)).astype(float)
    found = task.unmirror(torch.from_numpy(flipped_back), mirrored).numpy()
    known = ~np.isnan(found)
    assert known[:, 4:-4, 4:-4].all((1, 2)).tolist() == [True, True, all(mirrored)]
    np.testing.assert_array_equal(found[known], affinities(LABELS, task.edges)[known])


def test_with_mirrors_the_prediction_is_symmetric_and_has_no_seams(elsewhere):
    tifffile.imwrite("mirrored.tif", RAW[:, ::-1])
    predict("my run", "new.tif", "whole.zarr", "--mirrors")
    predict("my run", "mirrored.tif", "blocks.zarr", "--mirrors", "--block", "20", "30")
    whole, mirrored = read("whole.zarr/prediction"), read("blocks.zarr/prediction")[..., ::-1]
    np.testing.assert_allclose(whole[0], mirrored[0], atol=1e-5)
    np.testing.assert_allclose(whole[3, :, :-3], mirrored[3, :, 3:], atol=1e-5)
    assert 1e-3 < np.abs(whole - elsewhere["prediction"]).mean() < 0.1


def test_a_device_that_runs_out_of_memory_gets_smaller_blocks(elsewhere, monkeypatch, capsys):
    forward, room = UNet.forward, 2500

    def cramped(self, raw):
        if raw.numel() > room:
            raise torch.OutOfMemoryError
        return forward(self, raw)

    monkeypatch.setattr(UNet, "forward", cramped)
    predict("my run", "new.tif", "out.zarr")
    np.testing.assert_allclose(read("out.zarr/prediction"), elsewhere["prediction"], atol=1 / 512 + 1e-5)
    assert "ran out of memory, so blocks are now" in capsys.readouterr().err
    room = 10
    with pytest.raises(SystemExit, match="no memory even for the smallest block"):
        predict("my run", "new.tif", "other.zarr")


def test_an_own_model_goes_with_its_code_and_its_arrays(project, monkeypatch):
    monkeypatch.setenv("VOXMILL_TRUST_CODE", "1")
    write_h5("prior.h5", prior=RAW / 100)
    project.change(datasets={name: {"arrays": {"prior": "prior.h5"}} for name in ("cells", "unseen")})
    run = str(project.with_own_code("Echo").train().run)
    (project.folder / "nets.py").unlink()
    with pytest.raises(SystemExit, match="Give --array prior FILE"):
        predict(run, "test.h5", "out.zarr")
    write_h5("two.h5", prior=np.stack([RAW, RAW / 2]))
    with pytest.raises(SystemExit, match="it has 2 channels, and the model takes 1"):
        predict(run, "test.h5", "out.zarr", "--array", "prior", "two.h5")
    predict(run, "test.h5", "out.zarr", "--array", "prior", "prior.h5")
    np.testing.assert_allclose(read("out.zarr/prediction")[0], 1 / (1 + np.exp(-(RAW / 100))), atol=1e-6)
    with pytest.raises(SystemExit, match="needs the run's folder `code` beside it"):
        predict(shutil.copy(f"{run}/model.pt", "alone.pt"), "test.h5", "other.zarr")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "new.tif", "a.zarr"], "nowhere does not exist. Name an experiment's `model` folder"),
        (["my run/checkpoints/150.pt", "new.tif", "a.zarr"], "is a checkpoint"),
        (["new.tif", "new.tif", "a.zarr"], "new.tif is no model"),
        (["my run", "neww.tif", "a.zarr"], '^neww.tif does not exist. Did you mean "new.tif"'),
        (["my run", "new.tif", "a.png"], "Use .zarr, .tif, .nii.gz or .h5."),
        (["my run", "new.tif", "new.tif", "--overwrite"], "would change the input"),
        (["my run", "link.h5/raw", "data.h5", "--overwrite"], "would change the input"),
        (["my run", "n*.tif", "next.tif"], "would change the input, as one more of its files."),
        (["my run", "new.tif", "stack.tif"], "stack.tif exists. Name another output, or give --overwrite."),
        (["my run", "new.tif", "a.zarr", "--channels", "DAPI"], 'it has no channel "DAPI", but 1 channel.'),
        (["my run", "new.tif", "a.zarr", "--voxel-size", "4", "4", "--unit", "um"], "Check --voxel-size and --unit."),
        (["my run", "new.tif", "a.zarr", "--voxel-size", "4", "big"], "--voxel-size: .* Give a number."),
        (["my run", "new.tif", "a.zarr", "--scale", "100"], "--scale: give a number from 1/32 to 32"),
        (["my run", "new.tif", "a.zarr", "--scale", "1", "1", "1"], "--scale: give one number, or one each for y, x."),
        (["my run", "new.tif", "a.zarr", "--decoder", "min_size"], '--decoder: "min_size" is no NAME=VALUE'),
        (["my run", "new.tif", "a.zarr", "--decoder", "minsize=3"], '--decoder minsize: .*Did you mean "min_size"'),
        (["my run", "new.tif", "a.zarr", "--decoder", "merge=0.3"], "--decoder merge: the mutex decoder has no such"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(elsewhere, arguments, message):
    tifffile.imwrite("stack.tif", [RAW] * 5)
    write_h5("data.h5", raw=RAW)
    with h5py.File("link.h5", "w") as file:
        file["raw"] = h5py.ExternalLink("data.h5", "raw")
    before = sorted(Path().iterdir())
    with pytest.raises(SystemExit, match=message):
        predict(*arguments)
    assert sorted(Path().iterdir()) == before
