"""The settings of augmentation. Any of them can be combined. Lengths are in world units."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from voxmill.errors import UserError, format_value
from voxmill.sampling.augment import Augmentation
from voxmill.sampling.intensity import Intensity
from voxmill.sampling.warps import Warping, movable_axes
from voxmill.settings import (
    Auto,
    BaseConfig,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Share,
    Switch,
    config_error,
    parse_switch,
    world_length,
)
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.turn import AxisGroups

# In the finest voxels: the least, the default and the most.
SPACING, MISALIGNMENT, BLUR = (4, 32, 4096), (1, 8, 256), (0.3, 1, 16)
OF_SECTIONS = ("intensity_per_section", "missing_sections", "faint_sections", "misaligned_sections")
STRENGTHS = ("scale", "intensity_scale", "intensity_shift", "gamma", "noise", "blur", "colour", "hot_pixels")


def _all_or_some_axes(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Read a lone `y` or `t` as that axis, and not as "yes" or "true"."""
    try:
        return handler([given] if given in ("t", "z", "y", "x") else given)
    except ValidationError:
        raise config_error(f"{format_value(given)} is not allowed. Give true, false, or axes such as [y, x].") from None


class Elastic(BaseConfig):
    """`true` in its place takes the defaults."""

    spacing: Auto[PositiveFloat] = None
    """Between the control points of a smooth random warp; by default 32 voxels."""
    jitter: Auto[PositiveFloat] = None
    """The standard deviation of their movement; by default an eighth of the spacing."""


class Augment(BaseConfig):
    """`false` in its place turns all off."""

    mirror: Auto[Annotated[bool | list[Literal["t", "z", "y", "x"]], WrapValidator(_all_or_some_axes)]] = None
    """Mirror all axes, or those in a list, each half of the time. By default, the labels decide which."""
    swap: Auto[bool] = None
    """Swap axes of equal voxel size."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    """By up to this many degrees, either way; 180 gives any angle."""
    scale: Auto[Share] = None
    """Magnify or reduce by up to 1 + this."""
    elastic: Switch[Elastic] = None
    """Bend the patch smoothly."""
    warp_share: Share = 0.5
    """The share of the patches that `rotate`, `scale` and `elastic` act on."""
    intensity_scale: Auto[Share] = None
    """Contrast changes by up to this share."""
    intensity_shift: Auto[Annotated[float, Field(ge=0)]] = None
    """Brightness changes by up to this many standard deviations."""
    intensity_per_section: bool = False
    """Draw those two for each section."""
    gamma: Auto[Share] = None
    """The exponent, or its inverse, is up to 1 + this."""
    noise: Auto[Annotated[float, Field(ge=0, le=3)]] = None
    """Gaussian, of up to this many standard deviations."""
    blur: Auto[Annotated[float, Field(ge=0)]] = None
    """Gaussian, with a standard deviation of up to this length."""
    colour: Auto[Share] = None
    """Each channel gains or loses up to this share of each other channel."""
    intensity_share: Auto[Share] = None
    """The chance for a patch to get each of `gamma`, `noise`, `blur` and `colour`."""
    hot_pixels: Auto[Share] = None
    """The chance for a patch to get a few hot or dead pixels."""
    missing_sections: Share = 0
    """The chance for each section to be blank."""
    faint_sections: Share = 0
    """The chance for each to have a tenth of its contrast."""
    misaligned_sections: Share = 0
    """The chance for each to slip sideways, alone or with all that follow."""
    misalignment: Auto[PositiveFloat] = None
    """The longest slip; by default 8 voxels."""
    frame_stride: OneOrMore[Annotated[PositiveInt, Field(le=64)]] = [1]
    """A clip takes every frame, every second, and so on. With several values, each clip draws one."""

    @model_validator(mode="before")
    @classmethod
    def _switched_off(cls, given: Any) -> Any:
        nothing = {"mirror": False, "swap": False} | dict.fromkeys(STRENGTHS, 0)
        return nothing if parse_switch(given) is None else parse_switch(given)

    @property
    def warps(self) -> bool:
        bends = self.warp_share and (self.rotate or self.scale or self.elastic)
        return bool(self.misaligned_sections or bends or max(self.frame_stride) > 1)

    def mirrored_axes(self, geometry: Geometry) -> list[str]:
        if not isinstance(self.mirror, list):
            return list(geometry.axes) if self.mirror else []
        for axis in self.mirror:
            if axis not in geometry.axes:
                raise UserError(
                    f"training.augment.mirror: the data have no axis {axis}. Choose from {', '.join(geometry.axes)}."
                )
        return list(self.mirror)

    def on(self, geometry: Geometry, swappable: AxisGroups) -> Augmentation:
        """Return the augmentation for such data, in which settings that are still `auto` are off.

        Raises a `UserError` if the settings do not fit the data.
        """
        for name in OF_SECTIONS:
            if getattr(self, name) and geometry.ndim == 2:
                raise UserError(f"training.augment.{name}: these data are 2D, and have no sections. Remove it.")
        if max(self.frame_stride) > 1 and "t" not in geometry.axes:
            raise UserError("training.augment.frame_stride: these data have no time. Remove it, or give `axes: tyx`.")
        voxel = min(geometry.spacing)
        blur = world_length("training.augment.blur", self.blur, voxel, BLUR) if self.blur else 0
        intensity = Intensity(
            scale=self.intensity_scale or 0,
            shift=self.intensity_shift or 0,
            per_section=self.intensity_per_section,
            gamma=self.gamma or 0,
            noise=self.noise or 0,
            blur=[along * blur / size for along, size in zip(movable_axes(geometry), geometry.spacing)],
            missing=self.missing_sections,
            faint=self.faint_sections,
            colour=self.colour or 0,
            hot_pixels=self.hot_pixels or 0,
            share=1 if self.intensity_share is None else self.intensity_share,
        )
        slips = (
            self.misaligned_sections,
            world_length("training.augment.misalignment", self.misalignment, voxel, MISALIGNMENT),
        )
        warping = Warping(geometry, self.warp_share, self.rotate, self.scale or 0, *self._bending(voxel), *slips)
        mirrored = [axis in self.mirrored_axes(geometry) for axis in geometry.axes]
        turns = mirrored, swappable if self.swap else []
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
