"""Labels from ImageJ's ROIs and from QuPath's GeoJSON."""

import gzip
import json
import zipfile
from pathlib import Path

import microscopes
import numpy as np
import pytest
import tifffile
import yaml
import zarr
from hypothesis import given
from hypothesis import strategies as st
from inputs import read, read_all, refusal
from matplotlib.path import Path as Polygon
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiwrite

from voxmill.cli import main
from voxmill.io.outlines import Outline
from voxmill.volumes.box import Box

SHAPE = (45, 80)
CENTRES = np.indices(SHAPE)[::-1].reshape(2, -1).T + 0.5
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def inside(corners):
    """The reference, for corners as x and y."""
    return Polygon(corners).contains_points(CENTRES).reshape(SHAPE)


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


def feature(*rings, name=None, kind="annotation", **geometry):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": rings} | geometry,
        "properties": properties,
    }


def write_geojson(path, *features):
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def labels_of(path, raw=None):
    if raw is None:
        np.save("raw.npy", np.zeros(SHAPE))
    return read(raw or "raw.npy", role="labels", labels=path).values


@given(st.integers(0, 10_000), st.integers(3, 12))
def test_a_pixel_is_covered_if_its_centre_is(seed, corners):
    polygon = np.random.default_rng(seed).uniform(-10, 90, (corners, 2))
    outline = Outline("", [polygon[:, ::-1]])
    np.testing.assert_array_equal(outline.covers(Box.of(SHAPE)), inside(polygon))
    np.testing.assert_array_equal(outline.covers(Box((7, 9), (30, 41))), inside(polygon)[7:30, 9:41])


def test_rois_geojson_and_a_label_image_give_the_same_targets(project):
    random = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    around = np.column_stack([np.cos(angles), np.sin(angles)])
    polygons = [np.float32((x, y) + around * random.uniform(4, 8, (9, 1))) for x in range(8, 80, 16) for y in (10, 33)]
    ids = sum(inside(polygon) * np.uint16(id_) for id_, polygon in enumerate(polygons, start=1))
    tifffile.imwrite("raw.tif", np.float32((ids > 0) + random.normal(0, 0.1, SHAPE)))
    tifffile.imwrite("labels.tif", ids)
    roiwrite("RoiSet.zip", [ImagejRoi.frompoints(polygon) for polygon in polygons])
    write_geojson("objects.geojson", *(feature([*polygon.tolist(), polygon[0].tolist()]) for polygon in polygons))
    targets = []
    for labels in ("labels.tif", "RoiSet.zip", "objects.geojson"):
        project.change(datasets=None, task=None).change(task={"kind": "hot_distance"})
        project.change(datasets={"cells": {"raw": "raw.tif", "labels": labels}}).run_stages(until="targets")
        plan = project.plan()
        (run,) = plan.runs.values()
        folders = [plan.paths.targets(run.targets_key(dataset)) for dataset in run.datasets.values()]
        targets.append(
            [zarr.open_array(array, mode="r")[:] for folder in folders for array in sorted(folder.glob("*/0"))]
        )
    assert len(list(project.results.glob("targets/*.zarr"))) == 6
    assert len(np.unique(targets[0][0])) > 2
    np.testing.assert_equal(targets[1], targets[0])
    np.testing.assert_equal(targets[2], targets[0])


def test_imagejs_shapes():
    box = {"left": 10, "top": 5, "right": 40, "bottom": 25}
    ring = [0, 50, 5, 1, 70, 5, 1, 70, 25, 1, 50, 25, 4, 0, 55, 10, 1, 65, 10, 1, 65, 20, 1, 55, 20, 4]
    shapes = {
        "rectangle": ImagejRoi(roitype=ROI_TYPE.RECT, **box),
        "oval": ImagejRoi(roitype=ROI_TYPE.OVAL, **box),
        "ring": ImagejRoi(roitype=ROI_TYPE.RECT, shape_roi_size=len(ring), multi_coordinates=np.float32(ring)),
        "spline": ImagejRoi.frompoints([[25, 5], [40, 20], [25, 35], [10, 20]]),
    }
    shapes["spline"].options |= ROI_OPTIONS.SPLINE_FIT
    drawn = {}
    for name, roi in shapes.items():
        roi.tofile(f"{name}.roi")
        drawn[name] = labels_of(f"{name}.roi") > 0
    y, x = np.indices(SHAPE) + 0.5
    np.testing.assert_array_equal(drawn["rectangle"], (abs(x - 25) < 15) & (abs(y - 15) < 10))
    np.testing.assert_array_equal(drawn["oval"], ((x - 25) / 15) ** 2 + ((y - 15) / 10) ** 2 < 1)
    np.testing.assert_array_equal(drawn["ring"], inside(square(50, 5, 20)) & ~inside(square(55, 10, 10)))
    assert drawn["spline"].sum() == pytest.approx(np.pi * 15**2, rel=0.05)


def test_a_set_that_macos_packed_and_geojson_as_qupath_saves_it():
    roi = ImagejRoi.frompoints(square(3, 4, 10))
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("rois/a.roi", roi.tobytes())
        archive.writestr("__MACOSX/rois/._a.roi", b"litter")
    one = feature(square(3, 4, 10))
    Path("list.json").write_text(json.dumps([one]), "utf-8-sig")
    Path("one.geojson.gz").write_bytes(gzip.compress(json.dumps(one).encode()))
    for path in ("set.zip", "list.json", "one.geojson.gz"):
        np.testing.assert_array_equal(labels_of(path), inside(square(3, 4, 10)))


def test_classes_are_found_by_their_names_also_where_an_image_lacks_one():
    for name in "ab":
        np.save(f"{name}.npy", np.zeros(SHAPE))
    tumour = feature(square(2, 2, 20), square(8, 8, 4), name="Tumor")
    write_geojson(
        "a.geojson", tumour, feature(square(40, 2, 9), name="Stroma"), feature(square(60, 2, 9), name="Tumor")
    )
    write_geojson("b.geojson", tumour)
    settings = {"axes": "yx", "classes": {"tumor": "*.geojson", "other": "*.geojson/Stroma"}}
    expected = inside(square(2, 2, 20)) & ~inside(square(8, 8, 4)) | inside(square(60, 2, 9))
    np.testing.assert_array_equal(read_all("*.npy", role="classes.tumor", **settings)["a"].values, expected)
    assert [image.values.sum() for image in read_all("*.npy", role="classes.other", **settings).values()] == [81, 0]
    assert "It has: Stroma, Tumor, annotation" in refusal("*.npy", axes="yx", classes={"tumour": "*.geojson"})


def test_ids_of_outlines_are_not_taken_for_classes(project):
    write_geojson("a.geojson", feature(square(2, 2, 20), name="Tumor"))
    project.change(task=None).change(task={"kind": "one_hot", "classes": {"tumor": [1]}})
    assert "`classes: {tumor: a.geojson}`" in project.change(datasets={"cells": {"labels": "a.geojson"}}).refusal()


def test_a_region_around_the_cells_is_no_cell():
    cells = [feature(square(x, 10, 8), kind="cell") for x in (10, 30)]
    cells[1]["properties"]["classification"] = {"name": "Negative"}
    cells[0]["nucleusGeometry"] = feature(square(12, 12, 3))["geometry"]
    write_geojson("a.geojson", feature(square(2, 2, 40)), *cells)
    np.save("raw.npy", np.zeros(SHAPE))
    message = refusal("raw.npy", labels="a.geojson")
    assert "`labels: a.geojson/cell`" in message
    assert "`mask: a.geojson/annotation`" in message
    assert np.bincount(labels_of("a.geojson/cell").ravel())[1:].tolist() == [64, 64]
    assert labels_of("a.geojson/nucleus").sum() == 9
    assert read("raw.npy", role="mask", labels="a.geojson/cell", mask="a.geojson/annotation").values.sum() == 1600


def test_outlines_in_a_stack_lie_in_their_sections_and_are_joined():
    microscopes.write_hyperstack("raw.tif", np.zeros((4, 2, *SHAPE), np.uint8), "zcyx")
    places = [(1, 10), (2, 11), (2, 50), (3, 12)]
    write_geojson("a.geojson", *(feature(square(x, 5, 8), plane={"z": z, "t": 0}) for z, x in places))
    roiwrite("hyper.zip", [ImagejRoi.frompoints(square(x, 5, 8), z=z, c=1) for z, x in places])
    roiwrite("plain.zip", [ImagejRoi.frompoints(square(x, 5, 8), position=2 * z + 1) for z, x in places])
    roiwrite("old.zip", [ImagejRoi.frompoints(square(x, 5, 8), name=f"{2 * z + 1:04}-0009-{x:04}") for z, x in places])
    expected = np.zeros((4, *SHAPE))
    for (z, x), id_ in zip(places, [1, 1, 2, 1]):
        expected[z, 5:13, x : x + 8] = id_
    Path("planes").mkdir()
    for plane in range(4):
        write_geojson(f"planes/z{plane}.geojson", *(feature(square(x, 5, 8)) for z, x in places[::-1] if z == plane))
    for path in ("a.geojson", "hyper.zip", "plain.zip", "old.zip", "planes"):
        np.testing.assert_array_equal(labels_of(path, "raw.tif"), expected)
    roiwrite("nowhere.zip", [ImagejRoi.frompoints(square(1, 5, 8), name="cell")])
    assert "does not say in which plane" in refusal("raw.tif", labels="nowhere.zip")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([feature(square(100, 5, 8))], "outside the image of 45×80"),
        ([feature(type="Point", coordinates=[3, 3])], "is a line or a point"),
        ([feature(square(1, 5, 8), plane={"z": z}) for z in (0, 1)], "lie in several planes"),
        ([feature([[1, "a"]])], "is no GeoJSON of outlines"),
        ([3], "is no GeoJSON of outlines"),
        ([feature(square(0, 0, 45)), feature(square(0, 0, 8))], "encloses others, so it is no object. Delete it"),
        ([feature(square(0, 0, 45)), feature(square(1, 1, 8)), feature(square(20, 9, 8), name="A")], "Delete it"),
        ([feature(square(0, 0, 9), name="Ignore*"), feature(square(20, 9, 8), name="A")], "`labels: a.geojson/A`"),
    ],
)
def test_outlines_that_cannot_be_drawn(features, message):
    np.save("raw.npy", np.zeros(SHAPE))
    write_geojson("a.geojson", *features)
    assert message in refusal("raw.npy", labels="a.geojson")


def test_a_class_may_be_a_kind_or_have_derived_ones_but_two_are_never_the_same():
    np.save("raw.npy", np.zeros(SHAPE))
    cell = feature(square(2, 2, 20), kind="cell") | {"nucleusGeometry": feature(square(8, 8, 5))["geometry"]}
    write_geojson("a.geojson", cell)
    classes = {"cell": "a.geojson", "nucleus": "a.geojson"}
    assert [read("raw.npy", role=f"classes.{name}", classes=classes).values.sum() for name in classes] == [400, 25]
    assert "same outlines as classes.one" in refusal("raw.npy", classes={"one": "a.geojson", "two": "a.geojson"})
    write_geojson(
        "a.geojson", feature(square(2, 2, 3), name="Tumor: Positive"), feature(square(9, 2, 4), name="Tumorous")
    )
    assert labels_of("a.geojson/Tumor").sum() == 9


def test_an_unpacked_set_is_one_set():
    Path("RoiSet").mkdir()
    for x in (3, 30):
        ImagejRoi.frompoints(square(x, 4, 10)).tofile(f"RoiSet/0009-{x:04}.roi")
    assert np.bincount(labels_of("RoiSet").ravel())[1:].tolist() == [100, 100]


@pytest.mark.parametrize("ending", [".zip", "_seg.npy"])
def test_annotations_beside_their_images_are_the_labels_of_that_folder(ending):
    Path("in").mkdir()
    for name in "ab":
        tifffile.imwrite(f"in/{name}.tif", np.full(SHAPE, 7))
    assert "it stands for the images of raw" in refusal("in", labels="in", axes="yx")
    for name in "ab":
        if ending == ".zip":
            roiwrite(f"in/{name}.zip", [ImagejRoi.frompoints(square(3, 4, 10))])
        else:
            np.save(f"in/{name}_seg.npy", {"masks": inside(square(3, 4, 10)).astype(np.uint16)})
    assert read_all("in", role="labels", labels="in", axes="yx")["b"].values.sum() == 100


def test_init_takes_a_few_outlines_for_objects():
    np.save("raw.npy", np.zeros(SHAPE))
    write_geojson("a.geojson", feature(square(3, 4, 10)))
    main(["init", ".", "--images", "raw.npy", "--labels", "a.geojson"])
    assert yaml.safe_load(Path("config/config.yaml").read_text())["task"] == {"kind": "hot_distance"}
