"""Writing objects as outlines: a set of ImageJ's ROIs, or GeoJSON as QuPath reads it.

An outline runs along the edges of pixels, so filling it gives exactly the object's pixels again.
"""

import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from roifile import ROI_TYPE, ImagejRoi
from scipy import ndimage
from skimage.measure import find_contours

from voxmill.io import store
from voxmill.volumes.box import Box
from voxmill.volumes.ids import ranked
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.volume import Volume

# The commands of a path in a ROI with several rings.
MOVE_TO = 0
LINE_TO = 1
CLOSE = 4
Polygon = list[np.ndarray]
"""An outer ring, and then the rings of its holes. Each has x before y, and ends with its first corner."""


class Outlined(NamedTuple):
    """One object in one plane."""

    id: int
    class_number: int
    """Its class, counted from 1, or 0 if there are no classes."""
    plane: dict[str, int]
    """The index along z and t, as far as the image has those axes."""
    polygons: list[Polygon]


def outline_objects(segmentation: Volume, classes: Sequence[str], to_input: Resampling) -> Iterator[Outlined]:
    """Yield the objects of each plane. `to_input` says where the segmentation's voxels lie in those of its input."""
    ratio = np.array(to_input.ratio)
    shift = np.array(to_input.shift)
    for index, planes in zip(np.ndindex(segmentation.shape[:-2]), store.sections(segmentation)):
        # These are the input's planes whose centres lie in this one.
        firsts, stops = (np.ceil(np.add(index, end) * ratio[:-2] + shift[:-2] - 0.5).astype(int) for end in (0, 1))
        in_input = [dict(zip(segmentation.geometry.axes, own)) for own in itertools.product(*map(range, firsts, stops))]
        for channel, ids in enumerate(planes.reshape(-1, *segmentation.shape[-2:])):
            ranks = ranked(ids)
            for rank, (rows, columns) in enumerate(ndimage.find_objects(ranks), start=1):
                box = Box((rows.start, columns.start), (rows.stop, columns.stop))
                inside = ranks[box.index] == rank
                id_ = int(ids[box.index][inside][0])
                # Without a channel for each class, the values are the classes.
                class_number = id_ if len(classes) > 1 and not segmentation.channel_shape else channel + 1
                polygons = [
                    [((ring + box.start) * ratio[-2:] + shift[-2:])[:, ::-1] for ring in rings]
                    for rings in _trace(inside)
                ]
                yield from (Outlined(id_, class_number if classes else 0, plane, polygons) for plane in in_input)


def _trace(inside: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield the rings of each connected piece of a mask, the outer one first, with y before x."""
    pieces, _ = ndimage.label(inside)
    for number, (rows, columns) in enumerate(ndimage.find_objects(pieces), start=1):
        piece = np.pad(pieces[rows, columns] == number, 1)
        # The gaps are traced too, one by one, so that no ring touches itself at a corner.
        gaps, count = ndimage.label(~piece)
        filled = [gaps != gaps[0, 0], *(gaps == gap for gap in range(1, count + 1) if gap != gaps[0, 0])]
        yield [np.add(_corners(mask), (rows.start - 1, columns.start - 1)) for mask in filled]


def _corners(mask: np.ndarray) -> np.ndarray:
    """Return the closed ring around a connected mask without holes, which does not touch the array's sides."""
    (contour,) = find_contours(mask, 0.5)
    # The contour joins the middles of pixels' edges. Where it runs diagonally, it cuts off a corner.
    before = contour[:-1]
    after = contour[1:]
    is_diagonal = (before != after).all(axis=1)
    corners = np.where(before % 1 != 0, before, after)[is_diagonal] + 0.5
    return np.vstack([corners, corners[:1]])


def write_geojson(path: Path, objects: Iterable[Outlined], classes: Sequence[str]) -> None:
    """Write a feature for each object. Its name is its id."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number, outlined in enumerate(objects):
            coordinates = [[ring.round(4).tolist() for ring in _wound(polygon)] for polygon in outlined.polygons]
            geometry: dict[str, object] = {"type": "MultiPolygon", "coordinates": coordinates}
            if len(coordinates) == 1:
                geometry = {"type": "Polygon", "coordinates": coordinates[0]}
            if outlined.plane:
                geometry["plane"] = {"c": -1, "z": 0, "t": 0} | outlined.plane
            properties: dict[str, object] = {"objectType": "annotation", "name": str(outlined.id)}
            if outlined.class_number:
                properties["classification"] = {"name": classes[outlined.class_number - 1]}
            file.write(",\n" if number else "\n")
            file.write(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
        file.write("\n]}\n")


def _wound(polygon: Polygon) -> Polygon:
    """Return a polygon whose holes run the other way round than its outer ring, as both formats want."""
    outer, *holes = polygon
    return [outer, *(hole[::-1] for hole in holes)]


def write_rois(path: Path, objects: Iterable[Outlined], classes: Sequence[str]) -> None:
    """Write a set for ImageJ's ROI Manager. A ROI is named by its class, id and plane, and its group is its class."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for outlined in objects:
            rings = [ring[:-1] for polygon in outlined.polygons for ring in _wound(polygon)]
            corners = np.concatenate(rings)
            roi = ImagejRoi.frompoints(corners if (corners % 1).any() else corners.astype(np.int32))
            roi.roitype = ROI_TYPE.POLYGON
            if len(rings) > 1:
                roi = _composite(rings)
            class_name = [classes[outlined.class_number - 1]] if outlined.class_number else []
            plane = [f"{axis}{index}" for axis, index in outlined.plane.items()]
            roi.name = "-".join([*class_name, str(outlined.id), *plane])
            roi.group = outlined.class_number
            roi.z_position = outlined.plane.get("z", -1) + 1
            roi.t_position = outlined.plane.get("t", -1) + 1
            archive.writestr(f"{roi.name}.roi", roi.tobytes())


def _composite(rings: Sequence[np.ndarray]) -> ImagejRoi:
    """Return a ROI of several rings, which ImageJ stores as a path within a rectangle."""
    commands = []
    for ring in rings:
        kinds = [MOVE_TO] + [LINE_TO] * (len(ring) - 1)
        commands += [*np.column_stack([kinds, ring]).ravel(), CLOSE]
    corners = np.concatenate(rings)
    roi = ImagejRoi(
        roitype=ROI_TYPE.RECT, multi_coordinates=np.array(commands, np.float32), shape_roi_size=len(commands)
    )
    roi.left, roi.top = np.floor(corners.min(axis=0)).astype(int).tolist()
    roi.right, roi.bottom = np.ceil(corners.max(axis=0)).astype(int).tolist()
    return roi
