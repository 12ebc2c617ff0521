"""A network of fewer axes than its data, in training and in prediction, and the channels that it remembers."""

import csv
import re
import shlex
from pathlib import Path

import h5py
import microscopes
import nibabel
import numpy as np
import pytest
import tifffile
import yaozarrs
from projects import Project
from scipy import ndimage

from voxmill.cli import main
from voxmill.io import store
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps


def rods(sections, seed):
    """Bright rods through all sections of 48×48 pixels, and their ids."""
    random = np.random.default_rng(seed)
    y, x = np.indices((48, 48))
    ids = np.zeros((48, 48), np.uint16)
    for id_, place in enumerate(np.ndindex(3, 3), start=1):
        centre = np.multiply(place, 16) + random.uniform(7, 9, 2)
        ids[np.hypot(y - centre[0], x - centre[1]) < 5] = id_
    ids = np.stack([ids] * sections)
    return np.uint16(500 + 900 * ndimage.gaussian_filter(1.0 * (ids > 0), 0.6) + random.normal(0, 40, ids.shape)), ids


def with_decoy(raw):
    """The stain of the rods comes second, along the last axis but two."""
    return np.stack([np.flip(2000 - raw, -1), raw], axis=-3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A 2D model, trained on the sections of one channel of a stack."""
    project = Project.create(tmp_path_factory.mktemp("trained"))
    for name, seed in (("train", 0), ("new", 1)):
        raw, ids = rods(5, seed)
        microscopes.write_hyperstack(project.folder / f"{name}.tif", with_decoy(raw), "zcyx", ["actin", "DAPI"])
        tifffile.imwrite(project.folder / f"{name}-labels.tif", ids)
    datasets = {
        "cells": {"raw": {"path": "train.tif", "channels": "DAPI"}, "labels": "train-labels.tif"},
        "unseen": {"split": "test", "raw": "new.tif", "labels": "new-labels.tif", "region": {"z": [1, 4]}},
    }
    project.change(datasets=None, task=None).change(datasets=datasets, axes="yx", task={"kind": "hot_distance"})
    project.change(training={"iterations": 80, "validate_every": 40, "checkpoint_every": 999, "patch": [32, 32]})
    project.change(prediction={"join_sections": True, "export": ["tiff", "hdf5"]}).run_stages()
    return project


@pytest.fixture
def predict(trained, in_empty_folder):
    return lambda *arguments: main(["predict", str(trained.run), *arguments])


def assert_same_objects(found, truth):
    overlaps = Overlaps.of(truth, found)
    assert len(np.unique(found)) == len(np.unique(truth)) == np.count_nonzero(overlaps.ious() > 0.7)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_results_of_an_experiment_lie_on_its_stack(trained):
    results = trained.run / "predictions"
    stack = store.open_image(results / "unseen.zarr/segmentation")
    assert stack.geometry == Geometry("zyx", (2, 0.5, 0.5), (2, 0, 0), "um")
    assert_same_objects(stack.read(), rods(3, seed=1)[1])
    np.testing.assert_array_equal(tifffile.imread(results / "unseen.tif"), stack.read())
    with h5py.File(results / "unseen.h5") as file:
        assert (file["segmentation"].shape, file["z3/prediction"].shape) == ((3, 48, 48), (2, 48, 48))
    rows = table(results / "unseen.objects.csv")
    assert {(row["start_z"], row["stop_z"]) for row in rows} == {("1.0", "7.0")}
    assert float(rows[0]["size"]) == int(rows[0]["voxels"]) * 2 * 0.5 * 0.5
    assert float(trained.leaderboard[0]["unseen/ap50"]) == 1


def test_each_plane_of_volumes_over_time_is_segmented_in_the_channel_of_training(predict, capsys):
    raw, ids = (np.stack(parts) for parts in zip(rods(3, seed=2), rods(3, seed=3)))
    microscopes.write_hyperstack("a.tif", with_decoy(raw), "tzcyx", ["GFP", "dapi"])
    predict("a.tif", "out.zarr")
    assert 'The model gets the channel "dapi"' in capsys.readouterr().err
    for name in ("prediction", "segmentation"):
        yaozarrs.validate_zarr_store(f"out.zarr/{name}")
    found = store.open_image(Path("out.zarr/segmentation"))
    assert found.geometry == Geometry("tzyx", (1, 2, 0.5, 0.5), (0, 0, 0, 0), "um")
    assert_same_objects(found.read(), (ids + 9 * np.arange(6).reshape(2, 3, 1, 1)) * (ids > 0))
    rows = table("out.objects.csv")
    assert float(rows[-1]["size"]) == int(rows[-1]["voxels"]) * 0.5 * 0.5
    assert (rows[-1]["centre_t"], rows[-1]["centre_z"]) == ("1.0", "4.0")

    tifffile.imwrite("plane.tif", raw[1, 2])
    predict("plane.tif", "plane.zarr")
    alone = store.open_image(Path("plane.zarr/prediction")).read()
    np.testing.assert_array_equal(store.open_image(Path("out.zarr/prediction")).read()[:, 1, 2], alone)

    predict("a.tif", "joined.tif", "--join-sections")
    with tifffile.TiffFile("joined.tif") as file:
        assert file.series[0].axes == "TZYX"
        assert_same_objects(file.asarray(), (ids + 9 * np.arange(2).reshape(2, 1, 1, 1)) * (ids > 0))


def test_sections_of_another_pixel_size_come_back_on_their_nifti(predict):
    raw, ids = (values.repeat(2, 1).repeat(2, 2) for values in rods(2, seed=2))
    affine = np.diag([-0.25, 0.25, 3, 1])
    image = nibabel.Nifti1Image(raw.T, affine)
    image.header.set_xyzt_units("micron")
    image.to_filename("a.nii")
    predict("a.nii", "out.nii.gz", "--join-sections", "0.5")
    found = nibabel.load("out.nii.gz")
    np.testing.assert_array_equal(found.affine, affine)
    assert_same_objects(np.asarray(found.dataobj).T, ids)


def test_a_folder_of_images_and_stacks_has_one_table(predict):
    Path("in").mkdir()
    raw, _ = rods(2, seed=2)
    tifffile.imwrite("in/movie.tif", raw, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite("in/still.tif", raw[0])
    predict("in", "out.tif")
    assert [tifffile.imread(f"out.tif/{name}.tif").shape for name in ("movie", "still")] == [(2, 48, 48), (48, 48)]
    places = {(row["image"], row["centre_t"]) for row in table("out.objects.csv")}
    assert places == {("movie", "0.0"), ("movie", "1.0"), ("still", "")}


def unnamed_channels():
    microscopes.write_hyperstack("a.tif", with_decoy(rods(1, seed=2)[0][0]), "cyx")
    return "a.tif"


def unnamed_axes(*shape):
    np.save("a.npy", rods(int(np.prod(shape)), seed=2)[0].reshape(*shape, 48, 48))
    return "a.npy"


def frames_in_a_folder():
    Path("in").mkdir()
    for number, frame in enumerate(rods(2, seed=2)[0]):
        tifffile.imwrite(f"in/{number}.tif", frame, extratags=[(274, "H", 1, 4)])
    return "in"


@pytest.mark.parametrize(
    "save", [unnamed_channels, lambda: unnamed_axes(3), lambda: unnamed_axes(5, 1, 1), frames_in_a_folder]
)
def test_each_piece_of_advice_works_when_it_is_followed(predict, save):
    path = save()

    def follow(flags):
        """Return in how many ways it ends with a result. A refusal may lead to one more."""
        try:
            predict(path, "out.zarr", "--overwrite", *flags)
        except SystemExit as refusal:
            advice = re.findall(r"--(?:axes|channels|orientation) \w+", str(refusal))
            assert advice, refusal
            assert len(flags) < 6, refusal
            return sum(follow([*flags, *shlex.split(flag)]) for flag in advice)
        assert flags
        return 1

    assert follow([])


def test_sections_are_joined_only_where_there_are_any(predict):
    tifffile.imwrite("a.tif", rods(1, seed=2)[0][0])
    with pytest.raises(SystemExit, match="--join-sections: it is for a 2D model"):
        predict("a.tif", "out.tif", "--join-sections")


def planned(project, dataset, **settings):
    project.change(datasets=None, training={"patch": None}).change(datasets={"cells": dataset}, **settings)
    (run,) = project.plan().runs.values()
    return {name: [item.name for item in dataset.items] for name, dataset in run.datasets.items()}


def test_a_3d_network_trains_on_each_time_point_of_a_folder(project):
    for role, volume in zip(["raw", "labels"], rods(3, seed=0)):
        Path(role).mkdir()
        for time in range(3):
            tifffile.imwrite(f"{role}/t{time}.tif", volume + (volume > 0) * np.uint16(time), photometric="minisblack")
    dataset = {"raw": "raw", "labels": "labels", "axes": "tzyx"}
    assert planned(project, dataset) == {"cells": ["t0", "t1"], "cells_validation": ["t2"]}
    project.change(training={"patch": [2, 16, 16]}, task={"decoder": None}).run_stages()
    held_back = store.open_image(project.run / "predictions/cells_validation.zarr/segmentation")
    assert (held_back.shape, held_back.geometry.axes, held_back.geometry.offset[0]) == ((1, 3, 48, 48), "tzyx", 2)


def test_a_2d_network_trains_only_on_the_annotated_sections(project):
    raw, ids = rods(12, seed=0)
    tifffile.imwrite("raw.tif", raw)
    tifffile.imwrite("labels.tif", ids * np.isin(np.arange(12), [2, 7, 11])[:, None, None])
    dataset = {"raw": "raw.tif", "labels": {"path": "labels.tif", "annotated": "sections"}}
    assert planned(project, dataset, axes="yx") == {"cells": ["z02", "z07"], "cells_validation": ["z11"]}
    project.run_all_before_training()

    tifffile.imwrite("labels.tif", ids * np.isin(np.arange(48), [8, 24])[:, None])
    with pytest.raises(Exception, match="annotated sections lie across y"):
        project.plan()


def test_slices_that_are_trained_on_are_no_test_data(project):
    raw, ids = rods(6, seed=0)
    tifffile.imwrite("raw.tif", raw)
    tifffile.imwrite("labels.tif", ids)
    both = {"raw": "raw.tif", "labels": "labels.tif"}
    planned(project, both | {"region": {"z": [0, 4]}}, axes="yx")
    project.change(datasets={"unseen": both | {"split": "test", "region": {"z": [4, 6]}}}).plan()
    assert "48×48 of raw.tif, z=3" in project.change(datasets={"unseen": {"region": {"z": [3, 6]}}}).refusal()
