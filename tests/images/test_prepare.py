"""The same volume, however it was saved, is prepared alike."""

import json
import os
import unicodedata
from pathlib import Path

import h5py
import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from projects import write_h5
from references import blobs

from voxmill.errors import UserError
from voxmill.io import store
from voxmill.io.readers import ArrayLocation
from voxmill.job import run_job
from voxmill.session import Session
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


def ome_zarr_with_a_chosen_scale_and_two_units():
    axes = [{"name": a, "type": "space", "unit": "micrometer" if a == "z" else "nanometer"} for a in "zyx"]
    levels = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [0.04, size, size]}]}
        for n, size in enumerate((2.3, 4.6))
    ]
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}
    group = zarr.open_group("raw.zarr", attributes={"ome": ome})
    group.create_array("0", shape=(6, 40, 50), dtype=RAW.dtype, overwrite=True)
    group.create_array("1", data=RAW, overwrite=True)
    return {"raw": "raw.zarr/1"}


def zarr_3_with_a_voxel_size():
    zarr.create_array("raw.zarr", data=RAW, attributes={"voxel_size": [40, 4.6, 4.6], "offset": [0, 0, 0]})
    return {"raw": "raw.zarr", "unit": "nm"}


def cremi_hdf5():
    write_h5("raw.hdf", {"resolution": [40, 4.6, 4.6]}, **{"volumes/raw": RAW, "volumes/labels/ids": LABELS})
    return {"raw": "raw.hdf/volumes/raw", "labels": "raw.hdf/volumes/labels/ids", "unit": "nm"}


def big_endian_bigtiff():
    tifffile.imwrite("RAW.TIFF", RAW, bigtiff=True, byteorder=">")
    return {"raw": "RAW.TIFF"} | STATED


def grey_as_rgba_tiff():
    tifffile.imwrite("raw.tif", np.stack([RAW, RAW, RAW, np.full_like(RAW, 65535)], axis=-1), photometric="rgb")
    return {"raw": "raw.tif"} | STATED


def mrc():
    mrcfile.write("raw.mrc", RAW, voxel_size=(46, 46, 400))
    return {"raw": "raw.mrc", "unit": "nm"}


def mrc_with_sections_along_x():
    with mrcfile.new("raw.map", np.ascontiguousarray(RAW.T)) as file:
        file.header.maps, file.header.mapc, file.header.mx, file.header.mz = 1, 3, 25, 6
        file.header.cella = (25 * 46, 20 * 46, 6 * 400)
    tifffile.imwrite("labels.tif", LABELS, metadata={"axes": "ZYX"})
    return {"raw": "raw.map", "labels": "labels.tif", "unit": "nm"}


def npy():
    np.save("raw.npy", np.asfortranarray(RAW))
    return {"raw": "raw.npy"} | STATED


def folder_of_tiffs_with_litter():
    folder = Path(unicodedata.normalize("NFD", "coupes sériées [1]"))
    (folder / "__MACOSX").mkdir(parents=True)
    for number, section in enumerate(RAW, start=7):
        tifffile.imwrite(folder / f"z{number}.{'TIF' if number % 2 else 'tif'}", section)
    for name in (".DS_Store", "._z7.tif", "Thumbs.db", "desktop.ini", "notes.txt", "__MACOSX/z1.tif"):
        (folder / name).write_text("litter")
    return {"raw": "coupes sériées [1]"} | STATED


def pattern_of_16_bit_pngs_partly_in_rgb():
    for number, section in enumerate(RAW):
        imagecodecs.imwrite(
            f"raw_{5 * number}.{'PNG' if number % 2 else 'png'}", np.dstack([section] * [1, 3][number % 2]), codec="png"
        )
    return {"raw": "raw_*.png"} | STATED


def pattern_of_hdf5_sections():
    for number, (section, labels) in enumerate(zip(RAW, LABELS)):
        write_h5(f"s{number}.h5", raw=section, labels=labels)
    return {"raw": "s*.h5/raw", "labels": "s*.h5/labels"} | STATED


def ome_tiff_in_a_file_for_each_section():
    Path("set").mkdir()
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(6)
    )
    pixels = 'DimensionOrder="XYZCT" Type="uint16" SizeX="25" SizeY="20" SizeZ="6" SizeC="1" SizeT="1"'
    for z, section in enumerate(RAW):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels {pixels}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(f"set/{z}.ome.tif", section, description=xml, metadata=None)
    return {"raw": "set"} | STATED


def labels_that_imagej_rounded_and_calls_channels():
    resolution = ((217391, 10**6),) * 2
    metadata = {"axes": "ZYX", "unit": "nm", "spacing": 40}
    tifffile.imwrite("mask.tif", np.ones(RAW.shape, np.uint8), imagej=True, resolution=resolution, metadata=metadata)
    tifffile.imwrite("prior.tif", RAW, imagej=True)
    return ome_tiff() | {"mask": "mask.tif", "arrays": {"prior": "prior.tif"}}


def labels_with_axes_of_length_1():
    np.save("labels.npy", LABELS[None, ..., None])
    return grey_as_rgba_tiff() | {"labels": "labels.npy"}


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
        ome_zarr_with_a_chosen_scale_and_two_units,
        zarr_3_with_a_voxel_size,
        cremi_hdf5,
        big_endian_bigtiff,
        grey_as_rgba_tiff,
        mrc,
        mrc_with_sections_along_x,
        npy,
        folder_of_tiffs_with_litter,
        pattern_of_16_bit_pngs_partly_in_rgb,
        pattern_of_hdf5_sections,
        ome_tiff_in_a_file_for_each_section,
        labels_that_imagej_rounded_and_calls_channels,
        labels_with_axes_of_length_1,
        voxmills_own_zarr,
    ],
)
def test_each_format(project, save, monkeypatch):
    monkeypatch.setitem(store.CHUNK, "zyx", (2, 8, 8))
    monkeypatch.setitem(store.BLOCK, "zyx", (4, 16, 16))
    dataset = save()
    project.change(model={"inputs": ["raw"]})
    for role, expected in [("raw", RAW), ("labels", LABELS)]:
        image = prepared(project, role, **dataset)
        np.testing.assert_array_equal(image.read(), expected, strict=True)
        assert image.geometry == GEOMETRY


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 3, 0), (1, 0, 2, 3)], ids=["czyx", "zyxc", "zcyx"])
def test_channels_come_first_wherever_they_were(project, order):
    write_h5("raw.h5", raw=COLOURED.transpose(order))
    np.testing.assert_array_equal(prepared(project, raw="raw.h5").read(), COLOURED)


SMALL = (np.unique(LABELS, return_inverse=True)[1] % 4).astype(np.uint8)


def with_palette(values, colours):
    image = Image.fromarray(values)
    image.putpalette(np.ravel(colours).tolist())
    return image


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda s: with_palette(s, [[0, 0, 9], [200, 0, 0], [0, 9, 0], [7, 7, 7]]), SMALL),
        (lambda s: with_palette(3 - s, [[255] * 3, [170] * 3, [85] * 3, [0] * 3]), SMALL * 85),
        (lambda s: with_palette(s, [[0] * 3, *[[255] * 3] * 3]), SMALL),
        (lambda s: Image.fromarray(s > 1), (SMALL > 1) * 255),
        (lambda s: Image.fromarray(s).convert("RGBA"), SMALL),
        (lambda s: Image.fromarray(s).convert("LA"), SMALL),
        (lambda s: Image.fromarray(s * np.uint16(999)), SMALL * np.uint16(999)),
    ],
    ids=["palette", "palette of greys", "palette of whites", "one bit", "RGBA", "grey and alpha", "16 bits"],
)
def test_labels_in_pngs(project, save, expected):
    Path("masks").mkdir()
    for number, section in enumerate(SMALL):
        save(section).save(f"masks/{number}.png")
    np.testing.assert_array_equal(prepared(project, "labels", **npy(), labels="masks").read(), expected)


@pytest.mark.parametrize("dtype", [">f4", "f2", bool, "i1"])
def test_labels_of_any_type(project, dtype):
    np.save("labels.npy", SMALL.astype(dtype))
    found = prepared(project, "labels", **npy(), labels="labels.npy").read()
    np.testing.assert_array_equal(found, SMALL.astype(dtype).astype(np.uint64), strict=True)


def test_jpeg_sections_in_grey_or_rgb(project):
    smooth = np.add.outer(np.arange(6) * 20, np.add.outer(np.arange(20), np.arange(25))).astype(np.uint8)
    for number, section in enumerate(smooth):
        Image.fromarray(section).convert("RGB" if number % 2 else "L").save(f"{number}.JPG", quality=100)
    np.testing.assert_allclose(prepared(project, raw="*.jpg", **STATED).read(), smooth, atol=1)


@pytest.mark.parametrize(("flags", "expected", "offset"), [(None, -56, 80), (0, 200, -80), (5, -56, 80)])
def test_mrc_bytes_and_origin_as_imod_flags_them(project, flags, expected, offset):
    with mrcfile.new("raw.rec", np.full(RAW.shape, -56, np.int8)) as file:
        file.voxel_size, file.header.origin.z = 10, 80
    if flags is not None:
        with Path("raw.rec").open("r+b") as file:
            file.seek(152)
            file.write(np.int32([1146047817, flags]).tobytes())
    image = prepared(project, raw="raw.rec")
    assert (image.read()[0, 0, 0], image.geometry) == (expected, Geometry("zyx", (10, 10, 10), (offset, 0, 0), "Å"))


def test_an_ome_tiff_that_lacks_one_of_its_files(project):
    dataset = ome_tiff_in_a_file_for_each_section()
    Path("set/3.ome.tif").unlink()
    with pytest.raises(SystemExit, match="a plane that its OME metadata name is missing"):
        prepared(project, **dataset)


def test_sections_with_channels_that_only_the_config_names(project):
    for number in range(6):
        np.save(f"{number}.npy", COLOURED[:2, number])
    np.testing.assert_array_equal(prepared(project, raw="*.npy", axes="zcyx").read(), COLOURED[:2])


def test_imagejs_signed_values(project):
    tifffile.imwrite("raw.tif", RAW, imagej=True, metadata={"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0})
    np.testing.assert_array_equal(prepared(project, raw="raw.tif").read(), RAW.astype(int) - 32768)


@pytest.mark.parametrize("axes", [{}, {"axes": "yxc"}])
def test_element_size_um_is_z_y_x_whatever_the_axes(tmp_path, axes):
    write_h5(tmp_path / "a.h5", {"element_size_um": [2, 0.5, 0.25]} | axes, raw=np.ones((9, 8, 3)))
    with ArrayLocation((tmp_path / "a.h5",)).open() as stored:
        assert stored.voxel_size == (0.5, 0.25)


def test_an_ome_zarr_scale_of_ones_says_nothing(project):
    store.create_image("raw.zarr", RAW.shape, RAW.dtype, Geometry("zyx", (1, 1, 1), (0, 0, 0)))
    write_h5("sized.h5", {"resolution": [40, 4.6, 4.6], "unit": "nm"}, labels=LABELS)
    assert prepared(project, raw="raw.zarr", labels="sized.h5").geometry == GEOMETRY


def test_no_input_is_written_to(project):
    def state():
        return {
            file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes())
            for file in Path("raw.zarr").rglob("*")
        }

    dataset, before = funlib_zarr(), state()
    prepared(project, **dataset)
    assert state() == before
    with pytest.raises(UserError, match="lies in the input"):
        project.change(results="raw.zarr/results").plan()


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
        (
            "labels",
            -1,
            "-1.0, which is no id. ",
        ),
        ("labels", -2, "If it marks what is not annotated, add `ignore: -2`"),
        ("labels", 0.5, "0.5, which is no id"),
        ("labels", 0, "no voxel"),
        ("labels", 255, "wrong.h5/values: the value 255 fills 100% of it"),
    ],
)
def test_wrong_values_are_named(project, capsys, role, value, message):
    write_h5("wrong.h5", values=np.full((45, 80), value, float))
    with pytest.raises(SystemExit):
        project.change(datasets={"cells": {role: "wrong.h5"}}).run_stages()
    said = capsys.readouterr().err
    assert "datasets.cells" in said
    assert "wrong.h5" in said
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
        run_job(session.plan_file, job.id)
    assert "changed after" in capsys.readouterr().err
    assert not job.shared.exists()
