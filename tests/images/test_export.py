"""Models as ONNX and as bioimage.io packages, and objects as outlines."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import roifile
import tifffile
import torch
import zarr
from hypothesis import given, settings
from projects import Project, write_h5
from references import generators

import voxmill
from voxmill.cli import main
from voxmill.images.phantom import tissue
from voxmill.images.standalone_model import _scaled
from voxmill.io import export
from voxmill.io.outlines import Canvas
from voxmill.io.readers import ArrayLocation
from voxmill.sampling.normalisation import ImageScaling
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps
from voxmill.volumes.layout import Layout
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.volume import Volume

RAW, _ = tissue((45, 80), seed=1)
NOISE = np.random.default_rng(0).normal(100, 3, (200, 190)).round()
SPARSE = NOISE + 500 * (np.hypot(*np.indices(NOISE.shape) - 50) < 6)


@pytest.mark.parametrize(
    "image", [RAW, NOISE, SPARSE, 1000 - SPARSE, np.pad(SPARSE, 30), np.full((9, 9), 7), tissue((7, 90, 60), 0)[0]]
)
def test_the_scaling_in_torch_is_that_of_training(image):
    scaling = ImageScaling([12.0], [0.1])
    volume = Volume.of(image, Geometry("zyx"[-image.ndim :], (1,) * image.ndim, (0,) * image.ndim))
    ours = _scaled(torch.tensor(image[None, None], dtype=torch.float32), scaling)
    np.testing.assert_allclose(ours[0, 0], scaling.apply(volume).read(), atol=1e-5)


def by_onnx(file, **arrays):
    given = {name: array.astype(np.float32) for name, array in arrays.items()}
    return onnxruntime.InferenceSession(file).run(None, given)[0]


@pytest.mark.slow
def test_onnx_takes_any_size_and_agrees_with_python(trained, tmp_path, capsys):
    main(["export", str(trained.results / "tiny/model"), str(tmp_path / "cells.onnx")])
    assert "It holds no decoder" in capsys.readouterr().out
    model = voxmill.load(trained.run)
    for batch in ([RAW], [RAW[:7, :5], 300.0 * RAW[7:14, :5]], [SPARSE]):
        expected = model.predict(batch, output="prediction")
        np.testing.assert_allclose(by_onnx(tmp_path / "cells.onnx", raw=np.array(batch)[:, None]), expected, atol=1e-4)
    assert str(Path(voxmill.__file__).parent).encode() not in (tmp_path / "cells.onnx").read_bytes()
    with pytest.raises(SystemExit, match=r"cells\.onnx exists"):
        main(["export", str(trained.run), str(tmp_path / "cells.onnx")])
    with pytest.raises(SystemExit, match=r"Use \.onnx, or \.zip"):
        main(["export", str(trained.run), str(tmp_path / "cells.pt")])


def test_a_model_that_does_not_say_its_sizes_is_refused(project):
    run = project.with_own_code("Plain").train().run
    with pytest.raises(SystemExit, match=r"model\.step and model\.context"):
        main(["export", str(run), "out.onnx", "--trust-code"])
    assert not Path("out.onnx").exists()


VOLUMES = {name: {"raw": "volume.h5/raw", "labels": "volume.h5/labels", "voxel_size": [8, 4, 4]} for name in ["cells"]}
MODELS = {
    "2D": {},
    "3D": {"datasets": VOLUMES | {"unseen": None}, "training": {"patch": [8, 16, 16]}},
    "one normalisation for all": {
        "training": {"normalise": "dataset"},
        "task": {"kind": "hot_distance", "decoder": None},
    },
    "ResNet": {"model": {"kind": "resnet18", "depth": 2}, "training": {"patch": [32, 32]}},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_the_package_passes_its_own_test_and_all_four_ways_agree(tmp_path, monkeypatch, name):
    monkeypatch.setenv("BIOIMAGEIO_PERFORM_IO_CHECKS", "true")
    monkeypatch.setenv("BIOIMAGEIO_CACHE_PATH", str(tmp_path / "cache"))
    core = pytest.importorskip("bioimageio.core")
    monkeypatch.chdir(tmp_path)
    raw, labels = tissue((20, 40, 44), seed=0)
    write_h5("volume.h5", raw=raw, labels=labels)
    run = Project.create(tmp_path).change(**MODELS[name]).change(training={"iterations": 30}).train().run
    image = tissue((41, 45, 50) if name == "3D" else (181, 190), seed=5)[0]
    tifffile.imwrite("new.tif", image)
    main(["predict", str(run), "new.tif", "out.zarr"])
    by_command = zarr.open_array("out.zarr/prediction/0")[...]
    assert by_command.std() > 0.01
    np.testing.assert_array_equal(voxmill.load(run).predict(image, output="prediction"), by_command)

    main(["export", str(run), "model.onnx"])
    np.testing.assert_allclose(by_onnx("model.onnx", raw=image[None, None])[0], by_command, atol=1e-4)
    main(["export", str(run), "model.zip"])
    summary = core.test_model(Path("model.zip"))
    assert summary.status == "passed", summary.format_md()
    sample = core.predict(model=Path("model.zip"), inputs={"raw": image[None, None].astype(np.float32)})
    np.testing.assert_allclose(sample.members["prediction"].data[0], by_command, atol=1e-4)


@pytest.mark.slow
def test_a_further_array_is_a_further_input(project):
    write_h5("prior.h5", prior=RAW / 100)
    project.change(datasets={name: {"arrays": {"prior": "prior.h5"}} for name in ("cells", "unseen")})
    run = project.change(model={"inputs": ["raw", "prior"]}).train().run
    main(["export", str(run), "model.onnx"])
    arrays = {"raw": RAW, "prior": RAW[::-1] / 100}
    exported = by_onnx("model.onnx", **{name: array[None, None] for name, array in arrays.items()})
    np.testing.assert_allclose(exported[0], voxmill.load(run).predict(arrays, output="prediction"), atol=1e-4)


def write_outlines(file, ids, axes, classes=()):
    shape = ids.shape[-len(axes) :]
    volume = Volume.of(ids, Geometry(axes, (1,) * len(axes), (0,) * len(axes)))
    placement = export.Placement(Layout(axes, shape), Box.of(shape), Resampling.by([1] * len(axes)), None)
    export.write_segmentation(
        file, "rois" if file.suffix == ".zip" else "geojson", export.Exported(volume, classes, {}, placement)
    )


def filled(file, axes, shape, class_name=""):
    with ArrayLocation((Path(file),), class_name, canvas=Canvas(axes, shape)).open() as stored:
        return stored.data[...]


@pytest.mark.parametrize("name", ["objects.zip", "objects.geojson"])
@settings(max_examples=10)
@given(generators)
def test_outlines_hold_exactly_the_pixels_of_ragged_objects(tmp_path_factory, name, rng):
    """They have holes, islands and pieces that touch only at corners."""
    ids = rng.choice([0, 7, 2**40], (2, 12, 15), p=[0.2, 0.65, 0.15]).astype(np.uint64)
    file = tmp_path_factory.mktemp("outlines") / name
    write_outlines(file, ids, "zyx")
    for ours, theirs in zip(ids, filled(file, "zyx", ids.shape)):
        np.testing.assert_array_equal(ours != 0, theirs != 0)
        assert len(Overlaps.of(ours, theirs).voxels) == len(np.unique(ours)) == len(np.unique(theirs))


@pytest.mark.slow
@given(generators)
def test_geojson_is_valid_for_the_geometry_library_of_qupath(tmp_path_factory, rng):
    shapely = pytest.importorskip("shapely.geometry")
    ids = (rng.random((14, 14)) < rng.uniform(0.4, 0.9)).astype(np.uint64)
    file = tmp_path_factory.mktemp("outlines") / "objects.geojson"
    write_outlines(file, ids, "yx")
    (feature,) = json.loads(file.read_text())["features"]
    shape = shapely.shape(feature["geometry"])
    assert shape.is_valid
    assert shape.area == ids.sum()


@pytest.mark.parametrize(("ratio", "planes"), [(2, [0, 1]), (0.5, list(range(8)))])
def test_each_section_of_a_resampled_input_has_its_outlines_once(tmp_path, ratio, planes):
    volume = Volume.of(np.ones((4, 2, 2), np.uint64), Geometry("zyx", (1, 1, 1), (0, 0, 0)))
    placement = export.Placement(Layout("zyx", (len(planes), 2, 2)), volume.box, Resampling.by([ratio, 1, 1]), None)
    export.write_segmentation(tmp_path / "a.zip", "rois", export.Exported(volume, (), {}, placement))
    assert [roi.z_position - 1 for roi in roifile.roiread(tmp_path / "a.zip")] == planes


def test_classes_are_named(tmp_path):
    regions = np.array([[1, 1, 0, 2]], np.uint8)
    write_outlines(tmp_path / "regions.geojson", regions, "yx", ["tumour", "stroma"])
    assert filled(tmp_path / "regions.geojson", "yx", (1, 4), "stroma").astype(bool).tolist() == [[0, 0, 0, 1]]
    write_outlines(tmp_path / "objects.zip", np.stack([5 * (regions == 1), 9 * (regions == 2)]), "yx", ["a", "b"])
    assert [(roi.name, roi.group) for roi in roifile.roiread(tmp_path / "objects.zip")] == [("a-5", 1), ("b-9", 2)]


def test_outlines_lie_on_the_input_from_the_command_and_from_a_resampled_region(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = trained.copy(tmp_path / "project")
    tifffile.imwrite(project.folder / "fine.tif", RAW.repeat(2, 0).repeat(2, 1))
    new = {"split": "predict", "raw": "fine.tif", "voxel_size": [2, 2], "unit": "nm", "region": {"x": [40, 160]}}
    project.change(datasets={"new": new}, prediction={"export": ["rois", "geojson"]}).run_stages()
    ids = zarr.open_array(project.run / "predictions/new.zarr/segmentation/0")[...]
    for ending in ("zip", "geojson"):
        drawn = filled(project.run / f"predictions/new.{ending}", "yx", (90, 160))
        np.testing.assert_array_equal(drawn, np.pad(ids.repeat(2, 0).repeat(2, 1), ((0, 0), (40, 0))))
        main(["predict", str(trained.run), "project/fine.tif", f"out.{ending}", "--scale", "2", "--overwrite"])
        expected = voxmill.load(trained.run).predict(RAW.repeat(2, 0).repeat(2, 1), scale=2)
        np.testing.assert_array_equal(filled(f"out.{ending}", "yx", (90, 160)), expected)
