"""What a segmentation's objects measure."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import ranked

TRACK_COLUMNS = ["track_id", "t", "y", "x", "parent", "voxels", "size"]


def columns(axes: str) -> list[str]:
    return ["id", "voxels", "size", *(f"{part}_{axis}" for part in ("centre", "start", "stop") for axis in axes)]


def measure_objects(segments: np.ndarray, geometry: Geometry) -> list[list[float]]:
    """A row of `columns` for each object, in world units. Its box goes to its voxels' outer faces.

    >>> measure_objects(np.array([[0, 7, 7]]), Geometry("yx", voxel_size=(2, 4), offset=(0, 100)))
    [[7, 2, 16.0, 0.0, 106.0, -1.0, 102.0, 1.0, 110.0]]
    """
    rows, ranks = [], ranked(segments)
    for rank, spans in enumerate(ndimage.find_objects(ranks), start=1):
        places = np.nonzero(ranks[spans] == rank)
        id_, voxels = int(segments[spans][tuple(place[0] for place in places)]), len(places[0])
        centre = [span.start + float(place.mean()) for span, place in zip(spans, places)]
        points = (centre, [span.start - 0.5 for span in spans], [span.stop - 0.5 for span in spans])
        lengths = [voxels * math.prod(geometry.voxel_size), *(n for p in points for n in geometry.moved(p).offset)]
        rows.append([id_, voxels, *(float(f"{length:.12g}") for length in lengths)])
    return rows


def measure_tracks(frame: np.ndarray, geometry: Geometry, parents: Mapping[int, int]) -> list[list[float]]:
    """A row of `TRACK_COLUMNS` for each object in a video of one frame."""
    rows = measure_objects(frame, geometry)
    return [[id_, round(t), y, x, parents.get(int(id_), 0), voxels, size] for id_, voxels, size, t, y, x, *_ in rows]
