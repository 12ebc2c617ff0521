"""Each format is read with its values, axes, voxel size and channels' names."""

import json
import os
import pickle
import sys
from pathlib import Path

import czifile
import microscopes
import mrcfile
import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from inputs import inspected, read, read_all, refusal
from PIL import Image, ImageOps
from projects import write_h5

from voxmill.images.headers import read_header
from voxmill.io.lazy_arrays import Planes, Rearranged
from voxmill.io.readers import ArrayLocation
from voxmill.pipeline.hashing import HashCache

VALUES = np.random.default_rng(0).integers(0, 2**16, (2, 3, 2, 5, 12, 14), np.uint16)
"""Its axes are tile, t, c, z, y, x."""
VOLUME = VALUES[0, 0, 0]
PLANE = VOLUME[0]
BYTES = (PLANE >> 8).astype(np.uint8)
NAMES = ("DAPI", "GFP")
pytestmark = pytest.mark.usefixtures("in_empty_folder")


def assert_is(image, values, axes, voxel_size=None, names=None):
    np.testing.assert_array_equal(image.values, values)
    assert image.values.dtype == values.dtype
    assert image.geometry.axes == axes
    if voxel_size:
        assert image.geometry.in_unit("um").voxel_size[-len(voxel_size) :] == pytest.approx(voxel_size)
        assert image.geometry.unit
    if names:
        assert image.names == names


@pytest.mark.parametrize("compression", [0, 5, 6])
def test_the_scenes_of_a_czi_are_a_collection(compression):
    tiles = [
        ({"X": 100 * scene, "Y": -7, "Z": z, "C": c, "T": t, "S": scene}, VALUES[scene, t, c, z])
        for scene, t, c, z in np.ndindex(VALUES.shape[:4])
    ]
    microscopes.write_czi("a.czi", tiles, NAMES, compression)
    images = read_all("a.czi")
    assert list(images) == ["0", "1"]
    for scene, image in enumerate(images.values()):
        assert_is(image, VALUES[scene].swapaxes(0, 1), "tzyx", (0.5, 0.5, 0.5), NAMES)


@pytest.mark.parametrize(
    ("numbers", "scenes"),
    [([0, 1, 2, 3], "0123"), ([1, 2, 3, 4], "0123"), ([0, 2], "02"), ([2, 4], "13"), ([1, 2], None)],
)
def test_the_labels_of_scenes_may_count_from_0_or_from_1(numbers, scenes):
    microscopes.write_czi("run1.czi", [({"X": 0, "Y": 0, "S": scene}, PLANE) for scene in range(4)])
    for number in numbers:
        tifffile.imwrite(f"run1_s{number}.tif", np.full_like(PLANE, 1 + number))
    labels = {"path": "*.tif", "annotated": "images"}
    if scenes:
        paired = read_all("run1.czi", role="labels", labels=labels)
        assert {scene: image.values.max() - 1 for scene, image in paired.items()} == dict(zip(scenes, numbers))
    else:
        assert "from 0 or from 1" in refusal("run1.czi", labels=labels)


def test_a_file_of_many_scenes_is_parsed_once(monkeypatch):
    microscopes.write_czi("a.czi", [({"X": 0, "Y": 0, "S": scene}, PLANE) for scene in range(20)])
    opened = []
    monkeypatch.setattr(czifile, "CziFile", lambda path, real=czifile.CziFile: opened.append(path) or real(path))
    assert (len(read_all("a.czi")), len(opened)) == (20, 1)


def test_a_mosaic_is_put_together_without_its_coarser_scales():
    tiles = [({"X": 0, "Y": 0, "M": 0}, PLANE[:, :9]), ({"X": 6, "Y": 0, "M": 1}, PLANE[:, 6:])]
    microscopes.write_czi("a.czi", [*tiles, ({"X": 0, "Y": 0, "M": 2, "zoom": 2}, PLANE[::2, ::2])])
    assert_is(read("a.czi"), PLANE, "yx", (0.5, 0.5))


def test_the_series_and_tiles_of_a_lif_go_by_their_names():
    tiles = np.ascontiguousarray(VALUES[:, 0].swapaxes(1, 2))
    microscopes.write_lif("a.lif", {"pH 7.4": tiles[:1].copy(), "scan": tiles})
    assert list(read_all("a.lif")) == ["pH 7.4", "scan_0", "scan_1"]
    assert len(read_all("a.lif/scan")) == len(read_all("*.lif/sc*/*")) == 2
    assert_is(read("a.lif/scan/1"), VALUES[1, 0], "zyx", (2, 0.5, 0.5), ("Blue", "Green"))
    assert "Write a.lif/pH 7.4" in refusal("a.lif/other")


def test_imaris_is_read_without_its_padding():
    microscopes.write_imaris("a.ims", VALUES[0], (2, 0.5, 0.25), NAMES)
    assert_is(read("a.ims"), VALUES[0].swapaxes(0, 1), "tzyx", (2, 0.5, 0.25), NAMES)


@pytest.mark.parametrize("path", ["view.xml", "view.h5"])
def test_bigdataviewers_values_are_unsigned(path):
    microscopes.write_bigdataviewer("view.xml", VALUES, (2, 0.5, 0.25), NAMES)
    assert_is(read_all(path)["1"], VALUES[1].swapaxes(0, 1), "tzyx", (2, 0.5, 0.25), NAMES)
    assert_is(read("view.h5/t00002/s01/0/cells"), VALUES[0, 2, 1], "zyx")
    assert "Write view.h5/t00000/s00/0/cells" in refusal("view.h5/t00000/s00")


@pytest.mark.parametrize("name", ["old.mat", "new.mat", "new.h5"])
@pytest.mark.parametrize("shape", [(12, 12), (12, 12, 12), (5, 12, 14)])
def test_matlabs_rows_lie_on_those_of_a_tiff(name, shape):
    values = VALUES.ravel()[: np.prod(shape)].reshape(shape)
    in_matlab = np.moveaxis(values, 0, -1) if len(shape) == 3 else values
    if name == "old.mat":
        scipy.io.savemat(name, {"L": in_matlab, "threshold": 3, "note": "text"})
    else:
        microscopes.write_matlab_73(name, L=in_matlab)
    tifffile.imwrite("raw.tif", values)
    assert_is(read("raw.tif", role="labels", labels=name), values, "zyx"[-len(shape) :])
    assert_is(read(name), values, "zyx"[-len(shape) :])


@pytest.mark.parametrize(
    "attributes",
    [
        {"pixelResolution": {"dimensions": [250, 500, 2000], "unit": "nm"}},
        {"resolution": [0.25, 0.5, 2], "units": ["um"] * 3},
        {"transform": {"axes": list("zyx"), "scale": [2, 0.5, 0.25], "translate": [0, 0, 0], "units": ["um"] * 3}},
    ],
)
def test_n5_gives_its_finest_scale(attributes):
    microscopes.write_n5("a.n5/em/s0", VOLUME, **attributes)
    microscopes.write_n5("a.n5/em/s1", VOLUME[:, ::2, ::2])
    for path in ("a.n5", "a.n5/em", "a.n5/em/s0"):
        assert_is(read(path), VOLUME, "zyx", (2, 0.5, 0.25))
    assert "Write a.n5/em." in refusal("a.n5/other")


def test_a_missing_extra_is_named(monkeypatch):
    microscopes.write_n5("a.n5", VOLUME)
    monkeypatch.delitem(sys.modules, "voxmill.io.formats.n5", raising=False)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert "pip install tensorstore" in refusal("a.n5")


@pytest.mark.parametrize("path", ["set", "set/z3.ome.tif", "set/all.companion.ome", "set/*.tif"])
def test_ome_metadata_in_another_file(path):
    microscopes.write_ome_set("set", VOLUME)
    assert_is(read(path), VOLUME, "zyx", (2, 0.5, 0.5), ("DAPI",))
    Path("set/all.companion.ome").unlink()
    assert "all.companion.ome, which is not beside it" in refusal("set")


def test_ome_metadata_in_another_tiff_of_the_set():
    microscopes.write_ome_set("set", VOLUME)
    companion = Path("set/all.companion.ome")
    tifffile.tiffcomment("set/z0.ome.tif", companion.read_text().replace("urn:uuid:9", "urn:uuid:0"))
    companion.unlink()
    for file in sorted(Path("set").iterdir())[1:]:
        tifffile.tiffcomment(file, tifffile.tiffcomment(file).replace(companion.name, "z0.ome.tif"))
    assert_is(read("set/z3.ome.tif"), VOLUME, "zyx", (2, 0.5, 0.5))


def test_a_slide_is_read_at_full_resolution_without_its_previews():
    slide = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    common = {"photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter("a.svs") as file:
        file.write(slide, tile=(32, 32), description="Aperio Image Library\n96x64|AppMag = 20|MPP = 0.499", **common)
        file.write(slide[::8, ::8], description="Aperio Image Library\n96x64 -> 12x8", **common)
        file.write(slide[::2, ::2], tile=(16, 16), description="Aperio Image Library\n96x64 -> 48x32", **common)
        file.write(slide[:9, :9], subfiletype=1, description="Aperio Image Library\nlabel 9x9", **common)
    assert_is(read("a.svs"), np.moveaxis(slide, -1, 0), "yx", (0.499, 0.499), ("red", "green", "blue"))


def test_a_qptiff_has_its_stains_and_its_resolution():
    common = {"software": "PerkinElmer-QPI", "metadata": None, "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter("a.qptiff") as file:
        for name, plane in zip(NAMES, VOLUME):
            file.write(plane, tile=(16, 16), description=f"<Image><Name>{name}</Name></Image>", **common)
        file.write(BYTES[::4, ::4], description="<Image/>", **common)
    assert_is(read("a.qptiff"), VOLUME[:2], "yx", (0.5, 0.5), NAMES)


def test_the_series_of_an_ome_tiff_have_their_own_sizes_and_names():
    with tifffile.TiffWriter("a.ome.tif") as file:
        for size, name in enumerate(NAMES, start=1):
            metadata = {"PhysicalSizeX": size, "PhysicalSizeY": size, "Channel": {"Name": name}}
            file.write(PLANE, subifds=1, metadata=metadata)
            file.write(PLANE[::2, ::2], subfiletype=1)
    first, second = read_all("a.ome.tif").values()
    assert_is(first, PLANE, "yx", (1, 1), ("DAPI",))
    assert_is(second, PLANE, "yx", (2, 2), ("GFP",))


def test_a_plate_is_a_collection_by_itself_and_by_a_pattern():
    microscopes.write_plate("plate.zarr", {"A/1": VOLUME[0], "A/10": VOLUME[1], "B/2": VOLUME[2]})
    for path in ("plate.zarr", "plate.zarr/*/*/0", "plate.zarr/*/*", "*.zarr"):
        images = read_all(path)
        assert list(images) == ["A_1_0", "A_10_0", "B_2_0"]
        assert_is(images["B_2_0"], VOLUME[2], "yx", (0.5, 0.5))
    assert_is(read("plate.zarr/A/10"), VOLUME[1], "yx")
    assert "It holds: A/1/0, A/10/0, B/2/0" in refusal("plate.zarr/C/*")


def test_labels_within_a_plate_are_paired_with_their_fields():
    wells = {"A/1": VOLUME[0], "B/2": VOLUME[1]}
    microscopes.write_plate("plate.zarr", wells)
    for well, values in wells.items():
        microscopes.write_ome_zarr(f"plate.zarr/{well}/0/labels/nuclei", values // 9, "yx")
    labels = read_all("plate.zarr", role="labels", labels="plate.zarr/*/*/*/labels/nuclei")
    assert_is(labels["B_2_0"], VOLUME[1] // 9, "yx")


def test_the_root_of_a_store_means_its_finest_scale_and_no_hint_names_another():
    zarr.open_group("a.zarr", mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    microscopes.write_ome_zarr("a.zarr/0", VALUES[0, 0], "czyx", NAMES)
    assert_is(read("a.zarr"), VALUES[0, 0], "zyx", (0.5, 0.5, 0.5), NAMES)
    assert "Write a.zarr/0." in refusal("a.zarr/1")
    write_h5("a.h5", full=VOLUME, thumbnail=PLANE[::4, ::4], a_preview=PLANE)
    assert "Write a.h5/full, say" in refusal("a.h5")


def test_a_pattern_within_hdf5_pairs_images_and_labels():
    write_h5(
        "a.h5",
        **{f"{name}/{role}": VOLUME[n] // (1 + len(role)) for n, name in enumerate("pq") for role in ("raw", "gt")},
    )
    labels = read_all("a.h5/*/raw", role="labels", labels="a.h5/*/gt")
    assert list(labels) == ["p", "q"]
    assert_is(labels["q"], VOLUME[1] // 3, "yx")


@pytest.mark.parametrize(
    ("version", "least", "most", "dtype"),
    [
        (0, 0, 255, np.uint8),
        (0, 0, 0, np.uint8),
        (20140, 0, 255, np.uint8),
        (0, -128, 127, np.int8),
        (20140, 0, 0, np.int8),
    ],
)
def test_the_bytes_of_an_mrc_are_signed_only_if_its_header_says_so(version, least, most, dtype):
    with mrcfile.new("a.mrcs", BYTES.view(np.int8)) as file:
        file.header.nversion = version
        file.header.dmin = least
        file.header.dmax = most
    assert_is(read("a.mrcs"), BYTES.view(dtype), "yx")


@pytest.mark.parametrize("tag", range(2, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_picture_that_asks_to_be_turned(name, tag):
    exif = Image.Exif()
    exif[274] = tag
    Image.fromarray(BYTES).save("a.png", exif=exif)
    tifffile.imwrite("a.tif", BYTES, extratags=[(274, "H", 1, tag)])
    assert "`orientation: stored`" in refusal(name)
    assert_is(read(name, orientation="stored"), BYTES, "yx")
    assert_is(read(name, orientation="shown"), np.asarray(ImageOps.exif_transpose(Image.open("a.png"))), "yx")
    # Labels that ask the same lie on it either way.
    assert_is(read("a.tif", labels="a.png"), BYTES, "yx")


@pytest.mark.parametrize("unit", ["\\u03BCm", "\\u00B5m", "micron", "um"])
def test_imagejs_ways_to_write_a_micrometre(unit):
    tifffile.imwrite("a.tif", PLANE, imagej=True, resolution=(4, 4), metadata={"unit": unit})
    assert_is(read("a.tif"), PLANE, "yx", (0.25, 0.25))


def imagej(resolution=(1, 1), **metadata):
    tifffile.imwrite("a.tif", VOLUME, imagej=True, resolution=resolution, metadata={"axes": "ZYX"} | metadata)
    return "a.tif"


def hdf5(**attributes):
    write_h5("a.h5", attributes, raw=VOLUME)
    return "a.h5"


def ome_zarr_with_a_short_scale():
    microscopes.write_ome_zarr("a.zarr", VOLUME, "zyx")
    attributes = json.loads(Path("a.zarr/.zattrs").read_text())
    attributes["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] = [1, 1]
    Path("a.zarr/.zattrs").write_text(json.dumps(attributes))
    return "a.zarr"


def nifti_with_an_unknown_unit():
    image = nibabel.Nifti1Image(VOLUME.T, np.eye(4))
    image.header["xyzt_units"] = 7
    image.to_filename("a.nii")
    return "a.nii"


BROKEN_CALIBRATIONS = [
    lambda: imagej(unit="furlong"),
    lambda: imagej(unit="um", spacing="wide"),
    lambda: imagej(unit="um", spacing=-2),
    lambda: imagej(unit="um", resolution=((0, 1), (0, 1))),
    lambda: hdf5(resolution="fine"),
    lambda: hdf5(resolution=[np.inf, 1, 1], offset=[np.nan, 0, 0]),
    lambda: hdf5(resolution=[1] * 5, offset=[1] * 5),
    ome_zarr_with_a_short_scale,
    nifti_with_an_unknown_unit,
]


@pytest.mark.parametrize("save", BROKEN_CALIBRATIONS)
def test_broken_calibration_stops_only_a_file_without_a_voxel_size_in_the_config(save):
    path = save()
    assert "voxel_size" in refusal(path, network="zyx")
    assert inspected(path, network="zyx", voxel_size=[3, 3, 3]).items[0].geometry.voxel_size == (3, 3, 3)
    assert_is(read(path, voxel_size=[3, 3, 3], unit="um"), VOLUME, "zyx", (3, 3, 3))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("masks", [PLANE, VOLUME.astype(">i4"), np.asfortranarray(PLANE)])
def test_cellposes_masks_are_read_without_running_code(masks):
    np.save("a_seg.npy", {"outlines": 0 * masks, "masks": masks, "diameter": np.float64(3), "trap": MakesAFolder()})
    np.testing.assert_array_equal(read("a_seg.npy").values, masks)
    assert not Path("made").exists()


@pytest.mark.parametrize("content", [{"masks": np.array([[None]])}, {"flows": PLANE}, MakesAFolder()])
def test_other_pickles_are_refused(content):
    np.save("a_seg.npy", content)
    assert "Save masks as PNG/tif" in refusal("a_seg.npy")
    Path("b.npy").write_bytes(pickle.dumps(content))
    assert "cannot be read" in refusal("b.npy")
    assert not Path("made").exists()


def test_no_image_in_a_folder_is_passed_over_without_a_word():
    Path("in").mkdir()
    Image.fromarray(BYTES).save("in/a.bmp")
    tifffile.imwrite("in/b.tif", PLANE[1:])
    Path("in/b.oib").touch()
    scipy.io.savemat("in/c.mat", {"image": PLANE})
    dataset = inspected("in")
    assert [item.name for item in dataset.items] == ["a", "b"]
    assert "such as in/c.mat" in dataset.notes[0]
    Path("in/d.oib").touch()
    assert "in/d.oib is an image in a format that voxmill does not read" in refusal("in")
    assert "leave such files out with in/*.bmp" in refusal("in/*")


def test_a_folder_in_which_napari_left_metadata_is_no_zarr():
    zarr.open_group("data", mode="a")
    np.save("data/a.npy", PLANE)
    assert_is(read("data/a.npy"), PLANE, "yx")
    assert list(read_all("data")) == ["a"]


def test_what_was_prepared_from_a_misreading_is_not_used_again():
    with mrcfile.new("a.mrc", BYTES.view(np.int8)) as file:
        file.header.dmin = 0
        file.header.dmax = 255
    hashes = HashCache(Path("results/.state/identities.json"))
    header = read_header(ArrayLocation((Path("a.mrc"),)), hashes)
    of_its_bytes_alone = hashes.of(header.stored)
    assert header.identity != of_its_bytes_alone


@given(st.permutations(range(4)), st.sets(st.integers(0, 3)), st.data())
def test_lazy_arrays_index_as_numpy_does(order, flipped, data):
    values = VALUES[0, 0]
    planes = Planes(values.shape[:2], values.shape[2:], values.dtype, values.__getitem__)
    expected = np.flip(values, tuple(flipped)).transpose(order)
    index = []
    for side in expected.shape:
        start = data.draw(st.integers(0, side - 1))
        index.append(data.draw(st.sampled_from([start, slice(start, None), slice(start, start + 2)])))
    np.testing.assert_array_equal(Rearranged(planes, order, flipped=flipped)[tuple(index)], expected[tuple(index)])
