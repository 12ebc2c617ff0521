"""The tables of objects and counts, against scikit-image's `regionprops`."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from references import generators
from scipy import ndimage
from skimage.measure import label, regionprops

from voxmill.cli import main
from voxmill.decoding.measurements import Moments
from voxmill.images.phantom import tissue
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

OF_ANY_OBJECT = {
    "size": "area",
    "equivalent_diameter": "equivalent_diameter_area",
    "axis_major_length": "axis_major_length",
    "extent": "extent",
}
OF_FLAT_OBJECTS = ("axis_minor_length", "eccentricity", "perimeter", "solidity")
INTENSITIES = ("intensity_mean", "intensity_std", "intensity_min", "intensity_max")


def assert_like_regionprops(table, ids, channels, spacing):
    regions = regionprops(ids.astype(int), np.stack(list(channels.values()), -1).astype(float), spacing=spacing)
    assert list(table["id"]) == [region.label for region in regions]
    names = OF_ANY_OBJECT | ({name: name for name in OF_FLAT_OBJECTS} if ids.ndim == 2 else {})
    for ours, theirs in names.items():
        np.testing.assert_allclose(table[ours], [region[theirs] for region in regions], 1e-6, 1e-6, err_msg=ours)
    for channel, ending in enumerate(channels):
        for name in INTENSITIES:
            expected = [np.ravel(region[name])[channel] for region in regions]
            np.testing.assert_allclose(table[name + ending], expected, 1e-9, 1e-6, err_msg=name)
    for row, region in enumerate(regions):
        assert table["centre_y"][row] == pytest.approx(region.centroid[-2])
        if ids.ndim == 2 and region.eccentricity > 0.05:
            assert np.sin(table["orientation"][row] - region.orientation) == pytest.approx(0, abs=1e-6)
        if ids.ndim == 3 and np.linalg.matrix_rank(region.coords - region.coords[0]) == 3:
            assert table["axis_minor_length"][row] == pytest.approx(region.axis_minor_length)


@settings(max_examples=15)
@given(generators, st.sampled_from([((31, 40), (0.5, 0.5)), ((9, 12, 14), (3.0, 1.0, 1.0))]), st.integers(4, 50))
def test_blocks_give_the_measures_of_the_whole(rng, data, side):
    """The objects are ragged, have holes, touch one another, and some are in several pieces."""
    shape, spacing = data
    noise = ndimage.gaussian_filter(rng.normal(size=shape), 1)
    ids = label(np.digitize(noise, [0.05, 0.3])) % 23
    channels = {"_a": rng.integers(0, 2**16, shape), "_b": 1e6 + rng.random(shape)}
    geometry = Geometry("zyx"[-len(shape) :], spacing, (0,) * len(shape))
    parts = []
    for box in Box.of(shape).blocks([side] * len(shape)):
        parts.append(Moments.of(ids[box.index], box.start, np.stack(list(channels.values()))[box.index]))
        if len(shape) == 2:
            parts[-1] = parts[-1].with_outlines(Volume.of(ids, geometry).read(box.grow([2, 2])), box.start)
    moments = Moments.merge(parts)
    table = moments.places(geometry, geometry.axes) | moments.shapes(geometry, geometry.axes)
    assert_like_regionprops(table | moments.intensities(list(channels)), ids, channels, spacing)


def test_a_missing_value_leaves_only_its_own_object_and_channel_unmeasured():
    moments = Moments.of(np.array([[1, 1, 2]]), (0, 0), np.array([[[np.nan, 1, 2]], [[3, 5, 6]]]))
    table = moments.intensities(["_a", "_b"])
    np.testing.assert_array_equal([table["intensity_mean_a"], table["intensity_mean_b"]], [[np.nan, 2], [4, 6]])


@pytest.fixture
def stained(trained, tmp_path, monkeypatch):
    """A folder with an image and a stack, whose first channel the model has never seen."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    walls = np.stack([tissue((45, 80), seed)[0] for seed in range(3)]).astype(np.uint16)
    marker = np.random.default_rng(0).integers(0, 4000, walls.shape, np.uint16)
    metadata = {"Channel": {"Name": ["GFP", "walls"]}, "PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    metadata |= {"PhysicalSizeX": 4, "PhysicalSizeY": 4}
    tifffile.imwrite("images/flat.ome.tif", np.stack([marker[0], walls[0]]), metadata=metadata | {"axes": "CYX"})
    tifffile.imwrite("images/stack.ome.tif", np.stack([marker, walls]), metadata=metadata | {"axes": "CZYX"})
    return {"_GFP": marker, "_walls": walls}


def test_the_command_measures_every_channel_and_counts_each_section(trained, stained):
    main(["predict", str(trained.run), "images", "out.tif", "--channels", "walls"])
    objects = pd.read_csv("out.objects.csv")
    flat = objects[objects.image == "flat"].reset_index()
    first = {ending: channel[0] for ending, channel in stained.items()}
    assert_like_regionprops(flat, tifffile.imread("out.tif/flat.tif"), first, (4, 4))
    assert flat.centre_z.isna().all()

    stack = tifffile.imread("out.tif/stack.tif")
    last = objects[objects.id.isin(stack[2].ravel()) & (objects.image == "stack")].reset_index()
    assert_like_regionprops(last, stack[2], {ending: channel[2] for ending, channel in stained.items()}, (4, 4))
    counts = pd.read_csv("out.counts.csv")
    assert counts.objects.tolist() == [len(flat), *(len(np.unique(section[section > 0])) for section in stack)]
    assert counts.z.tolist()[1:] == [0, 1, 2]
    assert counts.total_size[0] == flat["size"].sum()


def test_the_workflow_writes_the_same_tables(trained, stained, tmp_path):
    main(["predict", str(trained.run), "images", "out.tif", "--channels", "walls", "--join-sections"])
    project = trained.copy(tmp_path / "project")
    new = {"split": "predict", "raw": {"path": str(tmp_path / "images"), "channels": "walls"}}
    project.change(datasets={"new": new}, prediction={"join_sections": True}).run_stages()
    for ending in ("objects", "counts"):
        ours = pd.read_csv(project.run / f"predictions/new.{ending}.csv").drop(columns="file")
        pd.testing.assert_frame_equal(ours, pd.read_csv(f"out.{ending}.csv").drop(columns="file"))


def test_an_image_without_objects_is_counted(trained, stained):
    main(["predict", str(trained.run), "images/flat*", "out.tif", "--channels", "1", "--decoder", "min_size=0"])
    settings = ["--decoder", "background=true", "--decoder", "threshold=1"]
    main(["predict", str(trained.run), "images/flat*", "none.tif", "--channels", "1", *settings])
    assert pd.read_csv("none.counts.csv").objects.tolist() == [0]
    assert list(pd.read_csv("none.objects.csv")) == list(pd.read_csv("out.objects.csv"))
