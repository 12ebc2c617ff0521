"""The settings of augmentation. Any of them can be combined. Lengths are in world units."""

import math
from typing import Annotated, Any

from pydantic import Field, model_validator

from voxmill.errors import UserError
from voxmill.sampling.augment import Augmentation
from voxmill.sampling.intensity import Intensity
from voxmill.sampling.warps import Warping, movable_axes
from voxmill.settings import Auto, Length, OneOrMore, Positive, Section, Share, Switch, switched, world_length
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.turn import AxisGroups

# In the finest voxels: the least, the default and the most.
SPACING, MISALIGNMENT, BLUR = (4, 32, 4096), (1, 8, 256), (0.3, 1, 16)
OF_SECTIONS = ("intensity_per_section", "missing_sections", "faint_sections", "misaligned_sections")


class Elastic(Section):
    """`true` in its place takes the defaults."""

    spacing: Auto[Length] = None
    """Between the control points of a smooth random warp; by default 32 voxels."""
    jitter: Auto[Length] = None
    """The standard deviation of their movement; by default an eighth of the spacing."""


class Augment(Section):
    """`false` in its place turns all off."""

    mirror: bool = True
    """Mirror each axis half of the time."""
    swap: bool = True
    """Swap axes of equal voxel size."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    """By up to this many degrees, either way; 180 gives any angle."""
    scale: Share = 0
    """Magnify or reduce by up to 1 + this."""
    elastic: Switch[Elastic] = None
    """Bend the patch smoothly."""
    warp_share: Share = 0.5
    """The share of the patches that `rotate`, `scale` and `elastic` act on."""
    intensity_scale: Share = 0.2
    """Contrast changes by up to this share."""
    intensity_shift: Annotated[float, Field(ge=0)] = 0.2
    """Brightness changes by up to this many standard deviations."""
    intensity_per_section: bool = False
    """Draw those two for each section."""
    gamma: Share = 0
    """The exponent, or its inverse, is up to 1 + this."""
    noise: Annotated[float, Field(ge=0, le=3)] = 0
    """Gaussian, of up to this many standard deviations."""
    blur: Annotated[float, Field(ge=0)] = 0
    """Gaussian, with a standard deviation of up to this length."""
    missing_sections: Share = 0
    """The chance for each section to be blank."""
    faint_sections: Share = 0
    """The chance for each to have a tenth of its contrast."""
    misaligned_sections: Share = 0
    """The chance for each to slip sideways, alone or with all that follow."""
    misalignment: Auto[Length] = None
    """The longest slip; by default 8 voxels."""
    frame_stride: OneOrMore[Annotated[Positive, Field(le=64)]] = [1]
    """A clip takes every frame, every second, and so on. With several values, each clip draws one."""

    @model_validator(mode="before")
    @classmethod
    def _switched_off(cls, given: Any) -> Any:
        nothing = {"mirror": False, "swap": False, "intensity_scale": 0, "intensity_shift": 0}
        return nothing if switched(given) is None else switched(given)

    @property
    def warps(self) -> bool:
        bends = self.warp_share and (self.rotate or self.scale or self.elastic)
        return bool(self.misaligned_sections or bends or max(self.frame_stride) > 1)

    def on(self, geometry: Geometry, swappable: AxisGroups) -> Augmentation:
        """Raises a `UserError` if the settings do not fit such data."""
        for name in OF_SECTIONS:
            if getattr(self, name) and geometry.ndim == 2:
                raise UserError(f"training.augment.{name}: these data are 2D, and have no sections. Remove it.")
        if max(self.frame_stride) > 1 and "t" not in geometry.axes:
            raise UserError("training.augment.frame_stride: these data have no time. Remove it, or give `axes: tyx`.")
        voxel = min(geometry.spacing)
        blur = self.blur and world_length("training.augment.blur", self.blur, voxel, BLUR)
        intensity = Intensity(
            self.intensity_scale,
            self.intensity_shift,
            self.intensity_per_section,
            self.gamma,
            self.noise,
            [along * blur / size for along, size in zip(movable_axes(geometry), geometry.spacing)],
            self.missing_sections,
            self.faint_sections,
        )
        slips = (
            self.misaligned_sections,
            world_length("training.augment.misalignment", self.misalignment, voxel, MISALIGNMENT),
        )
        warping = Warping(geometry, self.warp_share, self.rotate, self.scale, *self._bending(voxel), *slips)
        turns = self.mirror, swappable if self.swap else []
        return Augmentation(*turns, intensity, warping if self.warps else None, self.frame_stride)

    def _bending(self, voxel: float) -> tuple[float, float]:
        if not self.elastic:
            return math.inf, 0
        spacing = world_length("training.augment.elastic.spacing", self.elastic.spacing, voxel, SPACING)
        if (jitter := self.elastic.jitter or spacing / 8) > spacing / 2:
            raise UserError(
                f"training.augment.elastic.jitter: {jitter:g} would fold the image, at a spacing of {spacing:g}. "
                "Give at most half of that."
            )
        return spacing, jitter
