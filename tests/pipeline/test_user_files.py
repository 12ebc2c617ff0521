"""voxmill deletes only what it wrote."""

import csv
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from projects import write_h5

from voxmill.cli import main
from voxmill.files import atomic_write, remove_partials
from voxmill.images.phantom import tissue

MINE = np.arange(12).reshape(3, 4)


def train_on(project):
    return project.change(training={"iterations": 8}).run_stages()


def read(array):
    return zarr.open_array(array, mode="r")[...]


def predict(project, *arguments):
    main(["predict", str(project.run), *arguments, "--device", "cpu"])


def save_images(*names):
    Path("new").mkdir(exist_ok=True)
    for seed, name in enumerate(names):
        tifffile.imwrite(f"new/{name}.tif", tissue((32, 32), seed)[0])


@pytest.mark.parametrize("other", ["old-ctrl.tif", "a-b-ctrl.tif", "ctrl.tif.old"])
def test_a_writer_leaves_the_unfinished_files_of_a_similar_name(tmp_path, other):
    killed = tmp_path / ".partial-0123abcd-ctrl.tif"
    killed.touch()
    with atomic_write(tmp_path / other) as unfinished:
        unfinished.write_text("whole")
        remove_partials(tmp_path / "ctrl.tif")
    assert (tmp_path / other).read_text() == "whole"
    assert not killed.exists()


def test_files_beside_the_results_stay_where_they_are(finished):
    predictions, model = finished.run / "predictions", finished.results / "tiny/model"
    zarr.create_array(predictions / "unseen.zarr/proofread", data=MINE)
    notes = [predictions / "unseen.tif", predictions / "unseen.h5", model / "notes.txt", model / "data/notes.txt"]
    for file in notes:
        file.write_text("mine")
    redone = train_on(finished)
    assert (redone["predict"], redone["report"]) == (2, 1)
    np.testing.assert_array_equal(read(predictions / "unseen.zarr/proofread"), MINE)
    assert [file.read_text() for file in notes] == ["mine"] * 4
    assert (model / "data/model.pt").read_bytes() == (finished.run / "model.pt").read_bytes()
    assert not list(finished.results.rglob("kept"))


def test_an_edited_segmentation_is_kept_whole_and_its_place_is_told(finished, capsys):
    image = "predictions/unseen.zarr/segmentation"
    zarr.open_array(finished.run / image / "0", mode="r+")[:3, :4] = MINE + 1000
    edited = read(finished.run / image / "0")
    train_on(finished)
    np.testing.assert_array_equal(read(finished.run / "kept/1" / image / "0"), edited)
    assert read(finished.run / image / "0").max() < 1000
    assert f"{image} may hold work of yours, so it was moved to results/tiny/runs/" in capsys.readouterr().err
    main(["leaderboard", str(finished.config)])
    assert f"Kept:          results/tiny/runs/{finished.run.name}/kept" in capsys.readouterr().out


def test_an_edit_that_changes_no_size_is_kept_too(finished):
    leaderboard = finished.results / "tiny/leaderboard.csv"
    leaderboard.write_text(edited := leaderboard.read_text().replace("scored", "chosen"))
    train_on(finished)
    assert (finished.results / "tiny/kept/1/leaderboard.csv").read_text() == edited


def test_a_file_in_the_way_of_an_export_is_kept_and_an_outdated_export_is_not(finished):
    export = finished.run / "predictions/unseen.tif"
    export.write_text("mine")
    finished.change(prediction={"export": "tiff"}).run_stages()
    assert tifffile.imread(export).shape == (45, 80)
    train_on(finished.change(prediction=None))
    assert not export.exists()
    assert [file.read_text() for file in finished.run.glob("kept/**/*.tif")] == ["mine"]


def test_the_same_holds_for_events(events):
    events.run_stages()
    predictions = events.run / "predictions"
    write_h5(predictions / "unseen.h5", mine=MINE)
    zarr.create_array(predictions / "unseen.zarr/cuts", data=MINE)
    with (predictions / "unseen.csv").open("a") as table:
        table.write("looked at by eye\n")
    train_on(events)
    assert (predictions / "unseen.h5").exists()
    np.testing.assert_array_equal(read(predictions / "unseen.zarr/cuts"), MINE)
    assert (events.run / "kept/1/predictions/unseen.csv").read_text().endswith("by eye\n")

    write_h5("out.h5", mine=MINE)
    for _ in range(2):
        predict(events, "front/test.h5", "out.h5", "--array", "cube", "cube/test.h5", "--overwrite")
    with h5py.File("out.h5") as file:
        assert {name: len(array) for name, array in file.items()} == {"mine": 3, "predictions": 21}


def test_cleaning_up_spares_prepared_data_that_the_user_has_added_to(finished):
    targets = sorted(finished.results.glob("targets/*.zarr"))
    zarr.create_array(targets[0] / "proofread", data=MINE)
    shutil.rmtree(finished.results / "tiny/.state")
    main(["clean", str(finished.change(task={"lsds": {"sigma": 12}}).config), "--remove"])
    assert [path.exists() for path in targets] == [True, False]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_overwriting_a_zarr_replaces_only_its_own_images(finished):
    save_images("small")
    zarr.create_group("cell.zarr", attributes={"stain": "DAPI"}).create_array("proofread", data=MINE)
    predict(finished, "new/small.tif", "cell.zarr", "--overwrite")
    zarr.open_group("cell.zarr/segmentation").create_array("labels/painted", data=MINE)
    zarr.consolidate_metadata("cell.zarr")
    predict(finished, "test.h5/raw", "cell.zarr", "--overwrite")
    group = zarr.open_group("cell.zarr", mode="r")
    assert dict(group.attrs) == {"stain": "DAPI"}
    assert sorted(group) == ["prediction", "proofread", "segmentation"]
    for name in ("proofread", "segmentation/labels/painted"):
        np.testing.assert_array_equal(group[name][...], MINE)
    in_workflow = read(finished.run / "predictions/unseen.zarr/segmentation/0")
    np.testing.assert_array_equal(group["segmentation/0"][...], in_workflow)
    with pytest.raises(SystemExit, match="holds other data, in Zarr's format 3"):
        predict(finished, "test.h5/raw", "cell.zarr", "--overwrite", "--zarr-format", "2")


def test_overwriting_an_hdf5_file_replaces_only_its_own_arrays(finished):
    save_images("small")
    write_h5("cell.h5", {"stain": "DAPI"}, proofread=MINE)
    for image in ("new/small.tif", "test.h5/raw"):
        predict(finished, image, "cell.h5", "--overwrite")
    with h5py.File("cell.h5") as file:
        np.testing.assert_array_equal(file["proofread"], MINE)
        assert (file["proofread"].attrs["stain"], file["segmentation"].shape) == ("DAPI", (45, 80))


def test_overwriting_refuses_the_users_own_segmentation(finished):
    write_h5("cell.h5", segmentation=MINE)
    zarr.create_group("cell.zarr").create_array("segmentation", data=MINE)
    for output in ("cell.h5", "cell.zarr"):
        with pytest.raises(SystemExit, match="replaces only its own results"):
            predict(finished, "test.h5/raw", output, "--overwrite")
    np.testing.assert_array_equal(read("cell.zarr/segmentation"), MINE)


def test_overwriting_a_folder_leaves_its_other_files(finished):
    save_images("a", "b")
    Path("out.tif").mkdir()
    Path("out.tif/a-proofread.tif").write_text("mine")
    predict(finished, "new", "out.tif", "--axes", "yx", "--overwrite")
    assert sorted(file.name for file in Path("out.tif").iterdir()) == ["a-proofread.tif", "a.tif", "b.tif"]


def test_a_signed_name_is_text_in_a_spreadsheet_and_leads_to_its_file(project):
    save_images("+Dox", "-Dox", "plain")
    project.change(task=None).change(task={"kind": "hot_distance", "decoder": {"threshold": 0, "min_size": 0}})
    project.change(
        datasets={"unseen": None, "new": {"split": "predict", "raw": "new", "axes": "yx", "voxel_size": [4, 4]}}
    )
    project.run_stages(until="segment")
    rows = list(csv.DictReader((project.run / "predictions/new.objects.csv").read_text().splitlines()))
    assert {row["file"] for row in rows} == set(map(str, Path("new").iterdir()))
    assert {row["image"] for row in rows} == {"./+Dox", "./-Dox", "plain"}
    assert all(Path("new", f"{row['image']}.tif").samefile(row["file"]) for row in rows)
