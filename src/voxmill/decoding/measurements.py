"""Measuring the objects of a segmentation: their sizes, centres and bounding boxes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import run_starts

TRACK_COLUMNS = ["track_id", "t", "y", "x", "parent", "voxels", "size"]


def columns(axes: str) -> list[str]:
    """Return the names of the columns of a table of objects with those axes."""
    return ["id", "voxels", "size", *(f"{part}_{axis}" for part in ("centre", "start", "stop") for axis in axes)]


class Moments(NamedTuple):
    """A table with a row for each object, in voxels. The tables of blocks can be merged."""

    ids: np.ndarray
    voxels: np.ndarray
    sums: np.ndarray
    """The sum of the coordinates of each object's voxels."""
    first: np.ndarray
    last: np.ndarray

    @staticmethod
    def of(segments: np.ndarray, corner: Sequence[int]) -> "Moments":
        """Measure a block that starts at `corner`, from its runs of one id along the last axis."""
        flat = segments.ravel()
        starts = np.union1d(run_starts(flat), np.arange(0, flat.size, segments.shape[-1]))
        kept = flat[starts] != 0
        lengths = np.diff(starts, append=flat.size)[kept]
        first = np.transpose(np.unravel_index(starts[kept], segments.shape)) + corner
        last = np.transpose(np.unravel_index(starts[kept] + (lengths - 1), segments.shape)) + corner
        return Moments.merge([Moments(flat[starts[kept]], lengths, (first + last) / 2 * lengths[:, None], first, last)])

    @staticmethod
    def merge(parts: Iterable["Moments"]) -> "Moments":
        """Return one table of several, with one row for each id."""
        ids, *measures = map(np.concatenate, zip(*parts))
        order = np.argsort(ids, kind="stable")
        starts = run_starts(ids[order])
        reductions = (np.add, np.add, np.minimum, np.maximum)
        merged = (reduction.reduceat(column[order], starts) for reduction, column in zip(reductions, measures))
        return Moments(ids[order[starts]], *merged)

    def rows(self, geometry: Geometry, size_axes: str) -> Iterator[list[float]]:
        """Yield each object's values for `columns`, in world units. A box goes to its voxels' outer faces.

        `size_axes` are the axes that an object's size is taken over.
        """
        points = (self.sums / self.voxels[:, None], self.first - 0.5, self.last + 0.5)
        places = (point * geometry.voxel_size + geometry.offset for point in points)
        lengths = np.column_stack([self.voxels * math.prod(geometry.along(size_axes).voxel_size), *places])
        for id_, voxels, row in zip(self.ids, self.voxels, lengths):
            yield [int(id_), int(voxels), *(float(f"{length:.12g}") for length in row)]


def measure_objects(segments: np.ndarray, geometry: Geometry) -> list[list[float]]:
    """Return a row of `columns` for each object of a segmentation.

    >>> measure_objects(np.array([[0, 7, 7]]), Geometry("yx", voxel_size=(2, 4), offset=(0, 100)))
    [[7, 2, 16.0, 0.0, 106.0, -1.0, 102.0, 1.0, 110.0]]
    """
    return list(Moments.of(segments, [0] * segments.ndim).rows(geometry, geometry.axes))


def measure_tracks(frame: np.ndarray, geometry: Geometry, parents: Mapping[int, int]) -> list[list[float]]:
    """Return a row of `TRACK_COLUMNS` for each object in a video of one frame."""
    rows = measure_objects(frame, geometry)
    return [[id_, round(t), y, x, parents.get(int(id_), 0), voxels, size] for id_, voxels, size, t, y, x, *_ in rows]
