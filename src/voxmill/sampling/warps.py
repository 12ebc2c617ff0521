"""Rotation, scaling, elastic warps, misaligned sections and skipped frames: all that moves a patch off the voxel grid.

They are drawn as one map from the patch to the item, so the data are interpolated once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry, fine_axes
from voxmill.volumes.turn import FlipTranspose


@dataclass(frozen=True)
class Warp:
    """Takes a vector from the patch's anchor, to one from the anchor in the item."""

    matrix: np.ndarray
    jitter: np.ndarray
    """The standard deviation of the control points along each of the item's axes, in voxels."""
    spacing: Sequence[float]
    """Of the control points along each of the patch's axes, in voxels. Where it is infinite, all move alike."""
    slips: np.ndarray | None
    """What is added for each section."""
    whole: Sequence[bool]
    """The item's axes along which nothing moves: sections and frames are never blended."""

    def coordinates(self, box: Box, rng: np.random.Generator) -> np.ndarray:
        """Of that box of vectors, which holds the anchor: `(axes, *box.shape)`."""
        splines = [_spline(side, spacing) for side, spacing in zip(box.shape, self.spacing)]
        places = np.stack(np.meshgrid(*(controls for controls, _ in splines), indexing="ij"), axis=-1) + box.start
        draws = [1 if math.isinf(spacing) else count for spacing, count in zip(self.spacing, places.shape)]
        # A spline keeps what is linear, so the matrix acts on the control points alone.
        field = places @ self.matrix.T + self.jitter * rng.standard_normal((*draws, len(draws)))
        at_anchor = field
        for start, (_, basis) in zip(box.start, splines):
            at_anchor = basis[:, -start] @ at_anchor.reshape(len(basis), -1)
        field = (field - at_anchor).astype(np.float32)
        # Each product spreads the first axis and leaves it last, so the components end up first.
        for _, basis in splines:
            field = field.reshape(len(basis), -1).T @ basis
        field = field.reshape(-1, *box.shape)
        for axis in np.flatnonzero(self.whole):
            np.rint(field[axis], out=field[axis])
        if self.slips is not None:
            field += (self.slips - self.slips[:, [-box.start[0]]])[..., None, None].astype(np.float32)
        return field


@dataclass(frozen=True)
class Warping:
    """Lengths are in world units. A `share` of the patches is rotated, scaled and bent."""

    geometry: Geometry
    share: float = 1
    degrees: float = 0
    scale: float = 0
    spacing: float = math.inf
    jitter: float = 0
    misaligned: float = 0
    misalignment: float = 0

    def draw(self, turn: FlipTranspose, sections: int, rng: np.random.Generator, stride: int = 1) -> Warp | None:
        """`None` if the turn is all, so that stored targets are exact."""
        bent = bool(self.degrees or self.scale or self.jitter) and rng.random() < self.share
        slips = self._draw_slips(sections, rng) if self.misaligned else None
        if not bent and slips is None and stride == 1:
            return None
        size, movable = np.array(self.geometry.spacing), np.array(movable_axes(self.geometry))
        matrix = np.diag([float(stride), *[1] * (len(size) - 1)])
        if bent:
            factor = (1 + self.scale) ** rng.uniform(-1, 1)
            in_world = factor * _rotation(int(movable.sum()), math.radians(self.degrees), rng)
            matrix[np.ix_(movable, movable)] = in_world * size[movable] / size[movable, None]
        matrix = matrix @ np.transpose([turn.source_vector(unit) for unit in np.eye(len(size), dtype=int).tolist()])
        spacing = np.where(np.array(list(self.geometry.axes)) == "t", math.inf, self.spacing / size)
        return Warp(
            matrix,
            bent * movable * self.jitter / size,
            spacing.clip(min=1).tolist(),
            None if slips is None else matrix @ slips,
            (~movable | (not bent)).tolist(),
        )

    def _draw_slips(self, sections: int, rng: np.random.Generator) -> np.ndarray | None:
        """A section slips alone, or takes all later ones with it."""
        hit, lasting = rng.random(sections) < self.misaligned, rng.random(sections) < 0.5
        reach = np.rint(self.misalignment / np.array(self.geometry.voxel_size)).astype(int)[:, None] * [[0], [1], [1]]
        steps = hit * rng.integers(-reach, reach, (3, sections), endpoint=True)
        return (steps * lasting).cumsum(axis=1) + steps * ~lasting if steps.any() else None


def movable_axes(geometry: Geometry) -> tuple[bool, ...]:
    """All but time and thick sections."""
    fine = fine_axes(geometry.spacing)
    # The thick slices of a scan may lie across any axis.
    return fine if sum(fine) == 2 else (*fine[:-2], True, True)


def _rotation(ndim: int, most: float, rng: np.random.Generator) -> np.ndarray:
    """In the plane, or about a random axis."""
    angle, axis = rng.uniform(-most, most), rng.standard_normal(3) if ndim == 3 else np.array([1.0, 0, 0])
    z, y, x = axis / math.hypot(*axis)
    cross = np.array([[0, -x, y], [x, 0, -z], [-y, z, 0]])
    rotation = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    return rotation[-ndim:, -ndim:]


@lru_cache(maxsize=32)
def _spline(side: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """The places of a cubic B-spline's control points, and the weight of each at each voxel."""
    if math.isinf(spacing):
        return np.array([0, side]), (np.stack([np.arange(side, 0, -1), np.arange(side)]) / side).astype(np.float32)
    controls = np.arange(-1, (side - 1) // spacing + 3) * spacing
    d = np.abs(np.arange(side) - controls[:, None]) / spacing
    return controls, ((np.maximum(2 - d, 0) ** 3 - 4 * np.maximum(1 - d, 0) ** 3) / 6).astype(np.float32)
