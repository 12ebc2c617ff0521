"""Choosing channels, and putting them together from several files."""

from pathlib import Path

import microscopes
import nibabel
import numpy as np
import pytest
import tifffile
from inputs import inspected, read, read_all, refusal

from voxmill.errors import UserError
from voxmill.images.channels import Channels
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.discovery import Expected
from voxmill.images.inspection import inspect_dataset
from voxmill.pipeline.hashing import HashCache
from voxmill.volumes.layout import Layout

STAINS = np.random.default_rng(0).integers(0, 2**16, (6, 12, 14), np.uint16)
NAMES = ("DAPI", "GFP", "488", "twice", "twice", "FM 4-64/2%")
pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.parametrize(
    ("wanted", "indices"),
    [("dapi", [0]), (["GFP", "DAPI"], [1, 0]), ([4, "0"], [4, 0]), (488, [2]), ("FM 4-64/2%", [5]), ([1, 1], [1, 1])],
)
def test_by_name_or_by_index(wanted, indices):
    microscopes.write_hyperstack("a.tif", STAINS, "cyx", NAMES)
    image = read({"path": "a.tif", "channels": wanted})
    np.testing.assert_array_equal(image.values, STAINS[indices].squeeze())
    assert image.names == tuple(NAMES[index] for index in indices)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("RFP", 'no channel "RFP", but 6 channels, "DAPI", "GFP"'),
        (6, "from 0 to 5"),
        ("twice", "[3, 4] are all called"),
    ],
)
def test_a_wrong_channel_lists_the_right_ones(wanted, message):
    microscopes.write_hyperstack("a.tif", STAINS, "cyx", NAMES)
    assert message in refusal({"path": "a.tif", "channels": wanted})


def test_labels_may_be_a_channel_of_the_image():
    microscopes.write_hyperstack("a.tif", STAINS, "cyx", NAMES)
    raw = {"path": "a.tif", "channels": "DAPI"}
    assert "`labels: {path: ..., channels: 0}`" in refusal(raw, labels="a.tif")
    np.testing.assert_array_equal(read(raw, role="labels", labels={"path": "a.tif", "channels": 1}).values, STAINS[1])


@pytest.mark.parametrize(
    ("raw_shape", "labels_shape", "axes"),
    [
        ((6, 12, 14), (12, 14), "cyx"),
        ((12, 14, 6), (12, 14), "yxc"),
        ((2, 3, 12, 14), (3, 12, 14), "czyx"),
        ((3, 2, 12, 14), (3, 12, 14), "zcyx"),
        ((3, 5, 12, 14), (3, 5, 12, 14), "tzyx"),
        ((3, 5, 2, 12, 14), (3, 5, 12, 14), "tzcyx"),
    ],
)
def test_the_labels_shape_settles_which_axis_is_channels(raw_shape, labels_shape, axes):
    np.save("raw.npy", np.arange(np.prod(raw_shape)).reshape(raw_shape))
    np.save("labels.npy", np.ones(labels_shape, int))
    assert inspected("raw.npy", labels="labels.npy").items[0].arrays["raw"].layout.stored_axes == axes


@pytest.mark.parametrize("names", [("{}_dapi", "{}_gfp"), ("C1-{}", "C2-{}"), ("{}_w1", "{}_w2"), ("one/{}", "two/{}")])
def test_files_become_channels(names):
    for folder in ("one", "two", "masks"):
        Path(folder).mkdir()
    for number, well in enumerate(["A1", "B2"]):
        for channel, name in enumerate(names):
            tifffile.imwrite(f"{name.format(well)}.tif", STAINS[2 * number + channel])
        tifffile.imwrite(f"masks/{well}.tif", np.full((12, 14), number))
    raw = [f"{name.format('*')}.tif" for name in names]
    settings = {"labels": "masks", "axes": "yx"}
    np.testing.assert_array_equal([*read_all(raw, **settings).values()][1].values, STAINS[2:4])
    assert [*read_all(raw, role="labels", **settings).values()][1].values.min() == 1


def test_channels_of_several_files_keep_their_names_and_must_fit():
    microscopes.write_hyperstack("a.tif", STAINS[:2], "cyx", NAMES[:2])
    np.save("b.npy", STAINS[2].astype(np.float32) / 2)
    image = read({"path": ["a.tif", "b.npy"], "channels": [2, "GFP"]})
    np.testing.assert_array_equal(image.values, [STAINS[2] / 2, STAINS[1]])
    assert image.names == ("", "GFP")
    np.save("b.npy", STAINS[2, 1:])
    assert "b.npy (11×14) does not lie on a.tif (12×14)" in refusal(["a.tif", "b.npy"])


def test_folders_of_sections_become_channels():
    for folder, sections in (("one", STAINS[:3]), ("two", STAINS[3:])):
        Path(folder).mkdir()
        for number, section in enumerate(sections):
            tifffile.imwrite(f"{folder}/{number}.tif", section)
    np.testing.assert_array_equal(read(["one", "two"], axes="zyx").values, STAINS.reshape(2, 3, 12, 14))
    np.testing.assert_array_equal(read_all(["one", "two"], axes="zyx", network="yx")["z1"].values, STAINS[[1, 4]])


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("ending", [".tif", ".nii.gz"])
def test_nnunets_layout(channels, ending):
    def save(name, values):
        if ending == ".tif":
            tifffile.imwrite(name + ending, values)
        else:
            nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(name + ending)

    Path("imagesTr").mkdir()
    Path("labelsTr").mkdir()
    for case in range(3):
        save(f"labelsTr/case_{case:03}", STAINS[case])
        for channel in range(channels):
            save(f"imagesTr/case_{case:03}_{channel:04}", STAINS[2 * case + channel])
    images = read_all("imagesTr", labels="labelsTr")
    assert list(images) == ["case_000", "case_001", "case_002"]
    np.testing.assert_array_equal(images["case_002"].values, STAINS[4 : 4 + channels].squeeze())


def test_sections_that_are_named_like_nnunets_channels_stay_sections():
    Path("raw").mkdir()
    for number, section in enumerate(STAINS):
        tifffile.imwrite(f"raw/cells_{number:04}.tif", section)
    tifffile.imwrite("cells.tif", STAINS)
    assert read("raw", labels="cells.tif").geometry.axes == "zyx"


@pytest.mark.parametrize(
    ("own", "taken", "are_chosen", "picked"),
    [
        (["GFP", "DAPI"], ["DAPI"], False, (1,)),
        (["GFP", "DAPI"], ["dapi", "gfp"], False, (1, 0)),
        (["GFP", "DAPI"], ["DAPI", "GFP"], True, None),
        (["Hoechst", "GFP"], ["DAPI", "GFP"], False, None),
        (["", ""], ["DAPI", "GFP"], False, None),
        ([""], ["red", "green", "blue"], False, (0, 0, 0)),
        (["RFP", "DAPI"], ["DAPI", "GFP"], False, "Choose 2"),
        (["GFP", "DAPI"], [""], False, "Choose 1"),
        (["DAPI"], ["DAPI", "GFP", "RFP"], False, "Add the files"),
    ],
)
def test_a_network_gets_the_channels_that_it_was_trained_on(own, taken, are_chosen, picked):
    channels = Channels.of(Layout("cyx", (len(own), 8, 8)), own)
    if isinstance(picked, str):
        with pytest.raises(UserError, match=picked):
            channels.for_network(tuple(taken), are_chosen)
    else:
        assert channels.for_network(tuple(taken), are_chosen).layout.picked == picked


def test_a_number_that_is_a_name_and_an_index_is_not_guessed():
    microscopes.write_hyperstack("a.tif", STAINS[:3], "cyx", ["1", "2", "3"])
    assert "Give index=2 or name=2" in refusal({"path": "a.tif", "channels": 2})
    assert read({"path": "a.tif", "channels": ["index=2", "name=2", 0, 3]}).names == ("3", "2", "1", "3")


def test_the_files_of_channels_must_agree_on_their_voxel_size():
    tifffile.imwrite("plain.tif", STAINS[0])
    for name, size, unit in (("a", 0.5, "um"), ("b", 500, "nm"), ("c", 0.25, "um")):
        tifffile.imwrite(f"{name}.tif", STAINS[0], imagej=True, resolution=(1 / size,) * 2, metadata={"unit": unit})
    assert read(["plain.tif", "a.tif", "b.tif"]).geometry.voxel_size == (0.5, 0.5)
    assert "voxel_size" in refusal(["a.tif", "c.tif"], network="yx")


@pytest.mark.parametrize(("taken", "items"), [(("T1", "T2", "FLAIR"), 1), (("red", "green", "blue"), 3), (("",), 3)])
def test_numbered_files_without_labels_are_channels_only_for_a_network_of_as_many(taken, items):
    for number in range(3):
        tifffile.imwrite(f"case_{number:04}.tif", STAINS[number])
    dataset = ImageDataset(split="predict", raw="*.tif")
    assert len(inspect_dataset("new", dataset, Path(), HashCache(None), Expected("yx", taken)).items) == items
