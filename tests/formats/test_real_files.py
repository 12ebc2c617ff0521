"""Files that microscopes wrote are prepared as each format's own library reads them."""

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from inputs import inspected

from voxmill.images.dataset_config import ImageDataset
from voxmill.images.grid import choose_grid, plan_item
from voxmill.images.prepare import write_inputs
from voxmill.io import store
from voxmill.pipeline.blockwise import Phases

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Found an empty list of filters")]


def in_order(values, axes):
    """With the axes c, t, z, y, x, as far as they are longer than 1."""
    kept = [axis for axis, side in zip(axes, values.shape) if side > 1]
    return values.squeeze().transpose([kept.index(axis) for axis in "ctzyx" if axis in kept])


def of_nd2(path):
    import nd2

    with nd2.ND2File(path) as file:
        return [in_order(file.asarray(), "".join(file.sizes).lower())]


def of_czi(path):
    import czifile

    with czifile.CziFile(str(path)) as file:
        return [
            in_order(file.asarray(), file.axes.lower().replace("0", "c") if file.shape[-1] > 1 else file.axes.lower())
        ]


def of_lif(path):
    import liffile

    with liffile.LifFile(path) as file:
        by_name = {
            image.name: in_order(image.asarray(), "".join(image.dims).lower().replace("λ", "c"))
            for image in file.images
        }
    return [by_name[name] for name in sorted(by_name)]


def of_tiff(path):
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        axes = series.axes.lower().replace("s", "c")
        if "r" in axes:
            return [
                in_order(position, axes.replace("r", ""))
                for position in np.moveaxis(series.asarray(), axes.index("r"), 0)
            ]
        return [in_order(series.asarray(), axes)]


def of_ome_set(path):
    return [np.stack([tifffile.imread(file, key=0) for file in sorted(path.parent.glob("*.tiff"))])]


def of_zarr(array, axes):
    return lambda path: [in_order(zarr.open_array(found, mode="r")[:], axes) for found in sorted(path.glob(array))]


def of_n5(axes):
    def read(path):
        import tensorstore

        return [
            in_order(tensorstore.open({"driver": "n5", "kvstore": f"file://{path}/"}).result().read().result(), axes)
        ]

    return read


def of_nifti(path):
    return [np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj).T]


def of_bigdataviewer(path):
    with h5py.File(path.with_suffix(".h5")) as file:
        return [np.stack([file[f"t{time:05}/s00/0/cells"][0].view(np.uint16) for time in range(7)])]


def of_matlab(path):
    with h5py.File(path) as file:
        return [in_order(file["data"][:].T, "ycxz")]


# By path: the reference, and the first image's axes, voxel size in µm, and first channel's name.
FILES = {
    "nd2/cluster.nd2": (of_nd2, "tzyx", (0.5, 0.167809, 0.167809), "5-FAM/pH 9.0"),
    "nd2/example-multichannel.nd2": (of_nd2, "yx", (0.32339, 0.32339), "Mono"),
    "nd2/example-timelapse.nd2": (of_nd2, "tyx", (0.325, 0.325), "GFP 488 nm"),
    "nd2/example-zstack.nd2": (of_nd2, "zyx", (6, 0.32339, 0.32339), "FITC BP"),
    "czi/CD_s_1_t_3_c_2_z_5.czi": (of_czi, "tzyx", (0.32, 0.0905767, 0.0905767), "LED555"),
    "czi/RGB-8bit.czi": (of_czi, "yx", (1.083333, 1.083333), "red"),
    "lif/LeicaLASX_wavelength-sweep_example.lif": (of_lif, "yx", (0.1048144, 0.1048144), "550 nm"),
    "n5/data-3.1.3.n5/raw": (of_n5("xy"), "yx", None, ""),
    "n5/z5py.n5/gzip": (of_n5("cxy"), "yx", None, ""),
    "n5/z5py.n5/raw": (of_n5("cxy"), "yx", None, ""),
    "nifti/example_ct_sm.nii.gz": (of_nifti, "zyx", (3000, 3000, 3000), ""),
    "nifti/example_ct_sm_T300_output.nii.gz": (of_nifti, "zyx", (3000, 3000, 3000), ""),
    "ome-tiff/multi-channel.ome.tif": (of_tiff, "yx", None, ""),
    "ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif": (of_tiff, "tyx", (5.2304, 5.2304), "Default"),
    "ome-tiff/binary-only/master/multifile-Z3.ome.tiff": (of_ome_set, "zyx", None, ""),
    "ome-tiff/binary-only/companion/multifile-Z3.ome.tiff": (of_ome_set, "zyx", None, ""),
    "ome-zarr/bioformats2raw.zarr": (of_zarr("0/0", "tczyx"), "yx", None, ""),
    "ome-zarr/plate-01.zarr": (of_zarr("*/*/0/0", "yx"), "yx", (1, 1), ""),
    "ome-zarr/test_image_tczyx.zarr": (of_zarr("0", "tczyx"), "tzyx", (1, 0.5, 0.5), "channel_0"),
    "other/test.lsm": (of_tiff, "yx", (0.691888, 0.691888), "ChS1"),
    "other/small.svs": (of_tiff, "yx", (0.499, 0.499), "red"),
    "other/smallVideoBdv.xml": (of_bigdataviewer, "tyx", (1, 1), "1"),
    "other/smallVideoBdv.h5": (of_bigdataviewer, "tyx", (1, 1), "1"),
    "other/testfile14.mat": (of_matlab, "zyx", None, ""),
    "other/imagej-greek-mu/2d_t.tif": (of_tiff, "tyx", (3.000003e-6, 50), ""),
    "other/imagej-greek-mu/3d_c.tif": (of_tiff, "zyx", (130_000, 0.011, 2), ""),
}
# These files name no axes, and their shapes leave them open.
AXES = {"n5/z5py.n5/gzip": "yxc", "n5/z5py.n5/raw": "yxc", "other/testfile14.mat": "ycxz"}


@pytest.mark.parametrize("name", FILES)
def test_a_real_file_is_prepared_as_its_library_reads_it(name, real_data, tmp_path):
    path = real_data / "formats" / name
    if not path.exists():
        pytest.skip("needs the folder formats in VOXMILL_DATA")
    reference, axes, voxel_size, channel_name = FILES[name]
    items = inspected(str(path), axes=AXES.get(name)).items
    assert (items[0].geometry.axes, items[0].arrays["raw"].channel_names[0]) == (axes, channel_name)
    assert items[0].calibrated == bool(voxel_size)
    if voxel_size:
        assert items[0].geometry.in_unit("um").voxel_size[-len(voxel_size) :] == pytest.approx(voxel_size, rel=1e-5)
    dataset = ImageDataset(split="predict", raw=str(path))
    for number, (item, expected) in enumerate(zip(items, reference(path), strict=True)):
        planned = plan_item("new", dataset, item, choose_grid({"new": [item]}, None, None))
        phases = Phases(tmp_path / str(number))
        write_inputs(phases, {"": planned.inputs["raw"]})
        np.testing.assert_array_equal(
            store.open_image(phases.draft).read(),
            expected.astype(np.float32) if expected.dtype.kind == "f" else expected,
        )
