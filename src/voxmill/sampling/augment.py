"""Augmentation: random changes to the intensities and the geometry of a patch.

Flips and transposes keep a patch on the voxel grid. Rotation, scaling, elastic warps, misaligned sections and skipped
frames move it off the grid. Those are drawn as one map from the patch to the item, so the data are interpolated once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import AxisGroups, FlipTranspose
from voxmill.volumes.geometry import Geometry, fine_axes

# The share of its contrast that a faint section keeps.
FAINT_CONTRAST = 0.1
TINY = 1e-15
# The largest share of a patch's pixels that is hot or dead, and a hot one's largest value in standard deviations.
MOST_FAULTY = 0.005
HOTTEST = 30


@dataclass(frozen=True)
class Intensity:
    """The augmentation of intensities.

    Each number bounds a change to normalised intensities, or is the chance of a fault in each section.
    """

    scale: float = 0
    shift: float = 0
    per_section: bool = False
    gamma: float = 0
    noise: float = 0
    blur: Sequence[float] = ()
    """The largest standard deviation of the blur along each axis, in voxels."""
    missing: float = 0
    faint: float = 0
    colour: float = 0
    hot_pixels: float = 0
    """The chance for a patch to get some hot and dead pixels."""
    share: float = 1
    """The chance for a patch to get each of blur, colour, gamma and noise."""

    def change(self, raw: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a patch of shape `(channels, *space)` with random changes to its intensities.

        They come in the order of a microscope: the optics, the detector, and then the faults of sections.
        """
        space = tuple(range(1, raw.ndim))
        if any(self.blur) and self._acts(rng):
            from scipy.ndimage import gaussian_filter

            raw = gaussian_filter(raw, [0, *np.multiply(self.blur, rng.random())])
        if self.colour and self._acts(rng):
            mixing = np.eye(len(raw)) + rng.uniform(-self.colour, self.colour, (len(raw), len(raw)))
            raw = np.tensordot(mixing.astype(np.float32), raw, axes=1)
        if self.gamma and self._acts(rng):
            low = raw.min(space, keepdims=True)
            high = raw.max(space, keepdims=True)
            # Unlike a power, a logarithm and an exponential vectorise.
            logarithm = np.log((raw - low) / (high - low + TINY) + TINY)
            raw = low + (high - low) * np.exp(logarithm * (1 + self.gamma) ** rng.uniform(-1, 1))
        draws = (len(raw), raw.shape[1] if self.per_section else 1, *[1] * (raw.ndim - 2))
        scale, shift = rng.uniform(-1, 1, (2, *draws)).astype(np.float32)
        raw = raw * (1 + self.scale * scale) + self.shift * shift
        if self.noise and self._acts(rng):
            raw += rng.uniform(0, self.noise) * rng.standard_normal(raw.shape, np.float32)
        if self.hot_pixels and rng.random() < self.hot_pixels:
            _add_faulty_pixels(raw, rng)
        if self.missing or self.faint:
            darkest = raw.min(space, keepdims=True)
            missing, faint = rng.random((2, raw.shape[1]))
            sections = raw[:, faint < self.faint]
            means = sections.mean(axis=(2, 3), keepdims=True)
            raw[:, faint < self.faint] = means + FAINT_CONTRAST * (sections - means)
            raw[:, missing < self.missing] = darkest
        return raw

    def _acts(self, rng: np.random.Generator) -> bool:
        return self.share == 1 or rng.random() < self.share


def _add_faulty_pixels(raw: np.ndarray, rng: np.random.Generator) -> None:
    """Make some pixels of the camera hot, and a few dead, in place. They are the same in all sections or frames."""
    height, width = raw.shape[-2:]
    count = 1 + rng.poisson(MOST_FAULTY * rng.random() ** 2 * height * width)
    rows = rng.integers(height, size=count)
    columns = rng.integers(width, size=count)
    is_dead = rng.random(count) < 0.2
    raw[..., rows, columns] = np.where(is_dead, raw.min() - 2, HOTTEST * rng.uniform(0.1, 1))


@dataclass(frozen=True)
class Warp:
    """A map from vectors that start at the patch's anchor to vectors that start at the anchor in the item."""

    matrix: np.ndarray
    jitter: np.ndarray
    """The standard deviation of the control points along each of the item's axes, in voxels."""
    spacing: Sequence[float]
    """The spacing of the control points along each of the patch's axes, in voxels. If infinite, all move alike."""
    slips: np.ndarray | None
    """The shift that is added for each misaligned section, in shape `(axes, sections)`."""
    whole: Sequence[bool]
    """Whether each of the item's axes keeps whole coordinates, since sections and frames are never blended."""

    def coordinates(self, box: Box, rng: np.random.Generator) -> np.ndarray:
        """Return the warped vectors, in shape `(axes, *box.shape)`, for a box of vectors that holds the anchor."""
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
    """The augmentation that moves a patch off the voxel grid.

    Lengths are in world units. A `share` of the patches is rotated, scaled and bent.
    """

    geometry: Geometry
    share: float = 1
    degrees: float = 0
    scale: float = 0
    spacing: float = math.inf
    jitter: float = 0
    misaligned: float = 0
    misalignment: float = 0

    def draw(
        self, flip_transpose: FlipTranspose, sections: int, rng: np.random.Generator, stride: int = 1
    ) -> Warp | None:
        """Draw a warp that includes the flip and transpose, or `None` if those are all, so stored targets are exact."""
        bent = bool(self.degrees or self.scale or self.jitter) and rng.random() < self.share
        slips = self._draw_slips(sections, rng) if self.misaligned else None
        if not bent and slips is None and stride == 1:
            return None
        size = np.array(self.geometry.spacing)
        movable = np.array(movable_axes(self.geometry))
        matrix = np.diag([float(stride), *[1] * (len(size) - 1)])
        if bent:
            factor = (1 + self.scale) ** rng.uniform(-1, 1)
            in_world = factor * _rotation(int(movable.sum()), math.radians(self.degrees), rng)
            matrix[np.ix_(movable, movable)] = in_world * size[movable] / size[movable, None]
        units = np.eye(len(size), dtype=int).tolist()
        matrix = matrix @ np.transpose([flip_transpose.source_vector(unit) for unit in units])
        spacing = np.where(np.array(list(self.geometry.axes)) == "t", math.inf, self.spacing / size)
        return Warp(
            matrix,
            bent * movable * self.jitter / size,
            spacing.clip(min=1).tolist(),
            None if slips is None else matrix @ slips,
            (~movable | (not bent)).tolist(),
        )

    def _draw_slips(self, sections: int, rng: np.random.Generator) -> np.ndarray | None:
        """Draw the shift of each section, or `None` if none slips. One slips alone, or takes all later ones along."""
        hit = rng.random(sections) < self.misaligned
        lasting = rng.random(sections) < 0.5
        reach = np.rint(self.misalignment / np.array(self.geometry.voxel_size)).astype(int)[:, None] * [[0], [1], [1]]
        shifts = hit * rng.integers(-reach, reach, (3, sections), endpoint=True)
        return (shifts * lasting).cumsum(axis=1) + shifts * ~lasting if shifts.any() else None


def movable_axes(geometry: Geometry) -> tuple[bool, ...]:
    """Return for each axis whether warps may move along it, as they may along all but time and thick sections."""
    fine = fine_axes(geometry.spacing)
    # The thick slices of a scan may lie across any axis.
    return fine if sum(fine) == 2 else (*fine[:-2], True, True)


def _rotation(ndim: int, most: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the matrix of a rotation by at most that many radians: in the plane, or in 3D about a random axis."""
    angle = rng.uniform(-most, most)
    axis = rng.standard_normal(3) if ndim == 3 else np.array([1.0, 0, 0])
    z, y, x = axis / math.hypot(*axis)
    cross = np.array([[0, -x, y], [x, 0, -z], [-y, z, 0]])
    rotation = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    return rotation[-ndim:, -ndim:]


@lru_cache(maxsize=32)
def _spline(side: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of a cubic B-spline's control points, and the weight of each at each voxel."""
    if math.isinf(spacing):
        return np.array([0, side]), (np.stack([np.arange(side, 0, -1), np.arange(side)]) / side).astype(np.float32)
    controls = np.arange(-1, (side - 1) // spacing + 3) * spacing
    distance = np.abs(np.arange(side) - controls[:, None]) / spacing
    return controls, ((np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6).astype(np.float32)


@dataclass(frozen=True)
class Augmentation:
    """All the random changes that a training patch undergoes."""

    mirror: bool | Sequence[bool]
    """Whether all axes may be flipped, or whether each may."""
    swappable: AxisGroups
    intensity: Intensity = field(default_factory=Intensity)
    warping: Warping | None = None
    frame_strides: Sequence[int] = (1,)

    def draw_stride(self, rng: np.random.Generator) -> int:
        """Draw how many frames of the video lie between one frame of a patch and the next."""
        return int(rng.choice(self.frame_strides)) if len(self.frame_strides) > 1 else self.frame_strides[0]

    def draw_turn(self, ndim: int, rng: np.random.Generator) -> FlipTranspose:
        """Draw a transpose within each group of swappable axes, and a flip of those that may be flipped."""
        order = np.arange(ndim)
        for group in self.swappable:
            order[list(group)] = rng.permutation(order[list(group)])
        mirrored = (rng.random(ndim) < 0.5) & np.array(self.mirror)
        return FlipTranspose(tuple(order.tolist()), tuple(mirrored.tolist()))
