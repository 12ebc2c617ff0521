"""Reading BigDataViewer's HDF5 at full resolution, with the XML file that describes it.

The HDF5 file has a volume for each time point and *setup*. Setups that differ only in their channel are one image.
Tiles, angles and illuminations are separate images, and their registration is not applied.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import h5py
import numpy as np

from voxmill.errors import UserError
from voxmill.io.lazy_arrays import Stacked, Unsigned, image_at
from voxmill.io.stored import Calibration, Request, StoredArray, matching, numbered, only_image, wrap_read_errors


class _Setup(NamedTuple):
    """One channel of one image."""

    group: str
    channel_name: str = ""
    description: ElementTree.Element | None = None


def is_bigdataviewer(root: h5py.File) -> bool:
    """Return whether an HDF5 file is laid out as BigDataViewer's."""
    return any(re.fullmatch(r"s\d+", name) and f"{name}/resolutions" in root for name in root)


def as_intended(cells: h5py.Dataset) -> Any:
    """Return one of the file's arrays with its true values. Java has no unsigned types, so it wrote those as int16."""
    setup = re.fullmatch(r"/t\d+/(s\d+)/\d+/cells", cells.name)
    if not setup or cells.dtype.name != "int16" or setup[1] not in cells.file:
        return cells
    stated = np.ravel(cells.file[setup[1]].attrs.get("dataType", "uint16")).astype(str)[0]
    return cells if stated == "int16" else Unsigned(cells)


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the numbers of the wanted images. `file` is either of the two."""
    with wrap_read_errors(file):
        data_file, description = _files(file)
        with h5py.File(data_file, "r") as root:
            return matching(file, numbered(len(_images(root, description))), wanted)


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the image with the requested number."""
    with ExitStack() as stack:
        with wrap_read_errors(request.file):
            data_file, description = _files(request.file)
            root = stack.enter_context(h5py.File(data_file, "r"))
            images = _images(root, description)
            name = only_image(request, numbered(len(images)))
            setups = images[int(name)]
            times = sorted(time for time in root if re.fullmatch(r"t\d+", time) and setups[0].group in root[time])
            cells = [[root[f"{time}/{setup.group}/0/cells"] for setup in setups] for time in times]
            if len({volume.shape for of_time in cells for volume in of_time}) > 1:
                raise UserError(
                    f"{request.file} has volumes of several sizes. Name one, such as {data_file}{cells[0][0].name}."
                )
            first = as_intended(cells[0][0])
            volumes = Stacked(
                (len(times), len(setups)),
                first.shape,
                first.dtype,
                lambda place: as_intended(cells[place[0]][place[1]]),
            )
            data, axes = image_at(volumes, "tczyx", 0)
            # A large recording is split into partitions, which the main file links to.
            partitions = {Path(volume.file.filename) for of_time in cells for volume in of_time}
        content = tuple(sorted({data_file, *partitions}))
        names = tuple(setup.channel_name for setup in setups)
        stored = StoredArray(data, name, axes, content=content, channel_names=names)
        yield stored.calibrated(lambda: _calibration(setups[0].description))


def _files(file: Path) -> tuple[Path, ElementTree.Element | None]:
    """Return the HDF5 file, and the description of its setups if there is one."""
    if file.suffix.lower() != ".xml":
        beside = file.with_suffix(".xml")
        return file, ElementTree.parse(beside).find("SequenceDescription") if beside.exists() else None
    description = ElementTree.parse(file).find("SequenceDescription")
    data_file = description.findtext("ImageLoader/hdf5") if description is not None else None
    if not data_file:
        raise UserError(
            f"{file} describes no HDF5 file of BigDataViewer's. Name the file or store that has the images."
        )
    return file.parent / data_file.strip(), description


def _images(root: h5py.File, description: ElementTree.Element | None) -> list[list[_Setup]]:
    """Return the setups of each image. Without a description, each setup is an image."""
    if description is None:
        return [[_Setup(name)] for name in root if re.fullmatch(r"s\d+", name)]
    channels = description.iterfind("ViewSetups/Attributes/Channel")
    channel_names = {channel.findtext("id"): channel.findtext("name", "") for channel in channels}
    images = defaultdict(list)
    for setup in description.iterfind("ViewSetups/ViewSetup"):
        attributes = {attribute.tag: attribute.text for attribute in setup.iterfind("attributes/*")}
        group = f"s{int(setup.findtext('id', '')):02}"
        channel = attributes.pop("channel", None)
        image = tuple(attributes.items()) if channel else group
        images[image].append(_Setup(group, channel_names.get(channel, ""), setup))
    return list(images.values())


def _calibration(setup: ElementTree.Element | None) -> Calibration:
    unit = setup.findtext("voxelSize/unit") if setup is not None else None
    if setup is None or unit in (None, "px", "pixel", "pixels"):
        return {}, None
    return dict(zip("xyz", map(float, setup.findtext("voxelSize/size", "").split()))), unit
