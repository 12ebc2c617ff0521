"""Reading Imaris's `.ims` at full resolution. It is HDF5, with an array for each time point and channel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import h5py

from voxmill.io.formats.hdf5 import require_filters
from voxmill.io.lazy_arrays import Stacked, image_at
from voxmill.io.stored import Calibration, Request, StoredArray, wrap_read_errors


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the image of an Imaris file."""
    file = request.file
    with ExitStack() as stack:
        with wrap_read_errors(file):
            root = stack.enter_context(h5py.File(file, "r"))
            finest = root["DataSet/ResolutionLevel 0"]
            first = finest["TimePoint 0/Channel 0"]
            require_filters(first["Data"])
            # The arrays are padded to whole chunks.
            shape = [int(_text(first, f"ImageSize{axis}") or side) for axis, side in zip("ZYX", first["Data"].shape)]
            channels = len(finest["TimePoint 0"])
            volumes = Stacked(
                (len(finest), channels),
                tuple(shape),
                first["Data"].dtype,
                lambda place: finest[f"TimePoint {place[0]}/Channel {place[1]}/Data"],
            )
            data, axes = image_at(volumes, "tczyx", 0)
            names = tuple(_text(root.get(f"DataSetInfo/Channel {number}"), "Name") for number in range(channels))
        stored = StoredArray(data, axes=axes, content=(file,), channel_names=names)
        yield stored.calibrated(lambda: _calibration(root.get("DataSetInfo/Image"), shape))


def _text(group: h5py.Group | None, attribute: str) -> str:
    """Return an attribute, which Imaris stores as an array of single characters, or nothing if it is absent."""
    if group is None or attribute not in group.attrs:
        return ""
    return group.attrs[attribute].tobytes().decode(errors="replace").strip("\0")


def _calibration(image: h5py.Group | None, shape: list[int]) -> Calibration:
    """Return the voxel size. The file has the places of the image's outer faces, along x, y and z."""
    sizes = {}
    for number, (axis, side) in enumerate(zip("xyz", reversed(shape))):
        if far_face := _text(image, f"ExtMax{number}"):
            sizes[axis] = abs(float(far_face) - float(_text(image, f"ExtMin{number}"))) / side
    return sizes, _text(image, "Unit") or "um"
