"""The same volume, however it was saved, is prepared alike."""

import json
import os

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from projects import write_h5
from references import blobs

from voxmill.session import Session
from voxmill.stages.execution import execute
from voxmill.stages.prepare import prepare
from voxmill.volumes import store
from voxmill.volumes.geometry import Geometry

RAW = np.random.default_rng(0).integers(0, 60000, (6, 20, 25), np.uint16)
COLOURED = np.stack([RAW, RAW // 2, RAW // 3])
LABELS = blobs(RAW.shape, np.random.default_rng(0))
GEOMETRY = Geometry("zyx", (40, 4.6, 4.6), (0, 0, 0), "nm")
STATED = {"voxel_size": [40, 4.6, 4.6], "unit": "nm"}


def prepared(project, role="raw", **dataset):
    write_h5("labels.h5", labels=LABELS)
    project.change(datasets=None, training={"patch": None})
    project.change(datasets={"cells": {"labels": "labels.h5"} | dataset})
    project.run_stages(until="prepare")
    plan = project.plan()
    (run,) = plan.runs.values()
    return store.open_image(plan.paths.prepared(role, run.datasets["cells"].items[0].inputs[role].key))


def hdf5():
    write_h5("é raw.H5", raw=RAW.astype(">u2"), other=RAW[0])
    return {"raw": "é raw.H5/raw"} | STATED


def hdf5_with_attributes():
    write_h5("raw.hdf", {"element_size_um": np.float32([0.04, 0.0046, 0.0046])}, **{"volumes/raw": RAW})
    return {"raw": "raw.hdf", "unit": "nm"}


def hdf5_transposed():
    write_h5("raw.h5", raw=RAW.T)
    write_h5("transposed.h5", labels=LABELS.T)
    return {"raw": "raw.h5", "labels": "transposed.h5", "axes": "xyz", "voxel_size": [4.6, 4.6, 40], "unit": "nm"}


def ilastik_hdf5():
    write_h5("raw.h5", {"axistags": json.dumps({"axes": [{"key": key} for key in "xyzc"]})}, raw=RAW.T[..., None])
    tifffile.imwrite("labels.tif", LABELS, metadata={"axes": "ZYX"})
    return {"raw": "raw.h5", "labels": "labels.tif", "voxel_size": [4.6, 4.6, 40], "unit": "nm"}


def tiffs_with_wrong_axes_and_unit():
    tifffile.imwrite("raw.tif", RAW.T, imagej=True, resolution=(72, 72), metadata={"axes": "ZYX", "unit": "inch"})
    tifffile.imwrite("labels.tif", LABELS.T, metadata={"axes": "ZYX"})
    return {"raw": "raw.tif", "labels": "labels.tif", "axes": "xyz", "voxel_size": [4.6, 4.6, 40], "unit": "nm"}


def hdf5_with_dimension_labels():
    with h5py.File("raw.h5", "w") as file:
        for dimension, name in zip(file.create_dataset("raw", data=RAW.T).dims, "xyz"):
            dimension.label = name
    write_h5("transposed.h5", labels=LABELS.T)
    return {"raw": "raw.h5", "labels": "transposed.h5", "voxel_size": [4.6, 4.6, 40], "unit": "nm"}


def tiff_written_by_section():
    for section in RAW:
        tifffile.imwrite("raw.tif", section, append=True)
    return {"raw": "raw.tif"} | STATED


def plain_tiff():
    tifffile.imwrite("raw.tif", RAW, compression="lzw")
    return {"raw": "raw.tif"} | STATED


def imagej_tiff():
    metadata = {"axes": "ZYX", "spacing": 0.04, "unit": "micron"}
    tifffile.imwrite("raw.tif", RAW, imagej=True, resolution=(1 / 0.0046, 1 / 0.0046), metadata=metadata)
    return {"raw": "raw.tif", "unit": "nm"}


def ome_tiff():
    sizes = {"PhysicalSizeZ": 0.04} | {f"PhysicalSize{a}{k}": v for a in "XY" for k, v in [("", 4.6), ("Unit", "nm")]}
    tifffile.imwrite("raw.ome.tif", RAW, metadata={"axes": "ZYX"} | sizes)
    return {"raw": "raw.ome.tif"}


def funlib_zarr():
    array = zarr.open_group("raw.zarr", zarr_format=2).create_array("volumes/raw", data=RAW, chunks=(2, 8, 8))
    array.attrs.update({"resolution": [40, 4.6, 4.6], "units": ["nm"] * 3})
    return {"raw": "raw.zarr/volumes/raw"}


def ome_zarr_with_five_axes():
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    levels = [
        {"path": f"s{n}", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 40, 4.6 * 2**n, 4.6 * 2**n]}]}
        for n in (0, 1)
    ]
    group = zarr.open_group("raw.zarr", zarr_format=2, attributes={"multiscales": [{"axes": axes, "datasets": levels}]})
    for n in (0, 1):
        group.create_array(f"s{n}", data=RAW[None, None, :, :: 2**n, :: 2**n])
    return {"raw": "raw.zarr"}


def voxmills_own_zarr():
    image = store.create_image("own", RAW.shape, RAW.dtype, GEOMETRY)
    image.write(image.box, RAW)
    return {"raw": "own"}


@pytest.mark.parametrize(
    "save",
    [
        hdf5,
        hdf5_with_attributes,
        hdf5_transposed,
        ilastik_hdf5,
        tiffs_with_wrong_axes_and_unit,
        hdf5_with_dimension_labels,
        tiff_written_by_section,
        plain_tiff,
        imagej_tiff,
        ome_tiff,
        funlib_zarr,
        ome_zarr_with_five_axes,
        voxmills_own_zarr,
    ],
)
def test_each_format(project, save, monkeypatch):
    monkeypatch.setitem(store.BLOCK, 3, (4, 16, 16))
    dataset = save()
    for role, expected in [("raw", RAW), ("labels", LABELS)]:
        image = prepared(project, role, **dataset)
        np.testing.assert_array_equal(image.read(), expected, strict=True)
        assert image.geometry == GEOMETRY


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 3, 0), (1, 0, 2, 3)], ids=["czyx", "zyxc", "zcyx"])
def test_channels_come_first_wherever_they_were(project, order):
    write_h5("raw.h5", raw=COLOURED.transpose(order))
    np.testing.assert_array_equal(prepared(project, raw="raw.h5").read(), COLOURED)


def test_the_store_is_ome_zarr(project):
    write_h5("raw.h5", {"offset": [80, 0, 9.2]}, raw=COLOURED)
    prepared(project, raw="raw.h5", **STATED)
    group = zarr.open_group(next(project.results.glob("data/raw-*.zarr")))
    (image,) = group.attrs["ome"]["multiscales"]
    assert image["axes"][:2] == [{"name": "c", "type": "channel"}, {"name": "z", "type": "space", "unit": "nanometer"}]
    assert image["datasets"][0]["coordinateTransformations"] == [
        {"type": "scale", "scale": [1, 40, 4.6, 4.6]},
        {"type": "translation", "translation": [0, 80, 0, 9.2]},
    ]
    assert group["0"].metadata.dimension_names == ("c", "z", "y", "x")


@pytest.mark.parametrize(
    ("role", "value", "message"),
    [
        ("raw", np.nan, "NaN"),
        ("labels", -1, "-1.0, which is no id"),
        ("labels", 0.5, "0.5, which is no id"),
        ("labels", 0, "no voxel"),
        ("labels", 255, "hold one object, with the id 255"),
    ],
)
def test_wrong_values_are_named(project, capsys, role, value, message):
    write_h5("wrong.h5", values=np.full((45, 80), value, float))
    with pytest.raises(SystemExit):
        project.change(datasets={"cells": {role: "wrong.h5"}}).run_stages()
    said = capsys.readouterr().err
    assert "datasets.cells" in said
    assert message in said
    assert "Traceback" not in said
    assert not list(project.results.rglob(".partial*"))


def test_a_file_that_changes_after_planning_is_not_stored_under_its_old_key(project, capsys):
    session = Session.begin([project.config], {})
    job = next(job for job in session.plan.jobs.values() if job.role == "raw")
    with h5py.File("train.h5", "a") as file:
        file["raw"][0, 0] += 1
    os.utime("train.h5", (0, 0))
    with pytest.raises(SystemExit):
        execute(prepare, str(session.plan_file), job.name, "log", 1)
    assert "changed after" in capsys.readouterr().err
    assert not job.shared.exists()
