"""Where an array of another extent or voxel size lies in raw: a crop, or coarser labels."""

from typing import NamedTuple

import numpy as np

from voxmill.config.images.datasets import SourceConfig
from voxmill.errors import UserError, format_shape
from voxmill.planning.images.headers import Header
from voxmill.volumes.geometry import SAME_SIZE, Geometry
from voxmill.volumes.layout import Layout
from voxmill.volumes.units import convert, parse_unit

# Of one of raw's voxels. Headers of 32 bits round large offsets.
OFF_GRID = 0.02
SOME_SECTIONS = (
    " If it has only the annotated planes, save it with all, with 0 in the others, and write "
    "`labels: {path: ..., annotated: sections}`."
)


class CropPlacement(NamedTuple):
    """The length of an array's voxels, and the corner of its first, in raw's voxels."""

    factor: np.ndarray
    corner: np.ndarray

    @staticmethod
    def on(raw: Geometry) -> "CropPlacement":
        return CropPlacement(np.ones(raw.ndim), np.zeros(raw.ndim))


def place_beside(
    role: str,
    source: SourceConfig,
    headers: dict[str, Header],
    layouts: dict[str, Layout],
    geometry: Geometry,
    calibrated: bool,
) -> CropPlacement:
    """What the config says is set against raw's settled geometry, and what a file says against raw's file."""
    layout, raw = layouts[role], layouts["raw"]
    own_size, own_offset = _stated(headers[role], layout, geometry.unit)
    raw_size, raw_offset = (
        np.array(settled if stated is None else stated)
        for stated, settled in zip(_stated(headers["raw"], raw, geometry.unit), (geometry.voxel_size, geometry.offset))
    )

    factor = np.ones(geometry.ndim) if own_size is None else own_size / raw_size
    if size := getattr(source, "voxel_size", None):
        factor = np.divide(layout.ordered(size, 1), geometry.voxel_size)
    elif own_size is not None and not calibrated:
        raise UserError(
            f"its voxel size is {format_shape(own_size)}, and raw's is unknown. Give the dataset a `voxel_size`."
        )
    elif not np.allclose(factor, 1, SAME_SIZE) and not np.allclose(raw_size, geometry.voxel_size, SAME_SIZE):
        raise UserError(
            "its voxel size is not that of raw's file, which the dataset overrules. "
            f"Give its own too, as `{role}: {{path: ..., voxel_size: [...]}}`."
        )
    factor = np.where((np.abs(factor - factor.round()) < SAME_SIZE * factor) & (factor > 0.5), factor.round(), factor)

    if offset := getattr(source, "offset", None):
        readings = [np.subtract(layout.ordered(offset, 0), geometry.offset) / geometry.voxel_size]
    elif own_offset is not None:
        readings = [(own_offset - raw_offset) / raw_size]
        # OME-Zarr gives the centres of first voxels, though many writers leave that out for coarser scales.
        # NIfTI gives those centres too.
        if headers[role].stored.orientation or (headers[role].stored.scale_of and readings[0].any()):
            readings.insert(0, readings[0] - (factor - 1) / 2)
    elif (np.abs(layout.shape * factor - raw.shape) < np.maximum(factor, 1)).all():
        readings = [np.zeros(geometry.ndim)]
    else:
        raise UserError(misfit(role, layout, raw))
    return _checked(role, readings, factor, layout, raw)


def _stated(header: Header, layout: Layout, unit: str | None) -> tuple[np.ndarray | None, np.ndarray | None]:
    def ordered(values: tuple[float, ...] | None, time: float) -> np.ndarray | None:
        if not values or np.isnan(values).any():
            return None
        return np.array(layout.ordered(convert(values, parse_unit(header.stored.unit), unit), time, from_file=True))

    return ordered(header.stored.voxel_size, 1), ordered(header.stored.offset, 0)


def _checked(role: str, readings: list[np.ndarray], factor: np.ndarray, layout: Layout, raw: Layout) -> CropPlacement:
    finer, way_out = np.minimum(factor, 1), f"in world units, as `{role}: {{path: ..., offset: [...]}}`"
    on_grid = [corner for corner in readings if np.allclose(corner / finer, (corner / finer).round(), 0, OFF_GRID)]
    if not on_grid:
        distance = format_shape(readings[-1].round(3))
        raise UserError(
            f"its offset is {distance} voxels from raw's, off the voxel grid. Give the right one {way_out}."
        )
    corner = (on_grid[0] / finer).round() * finer
    # The last of coarser voxels may reach past raw.
    if (corner < 0).any() or (corner + (np.array(layout.shape) - 1) * factor >= raw.shape).any():
        raise UserError(
            f"it reaches from voxel {format_shape(corner)} to {format_shape(corner + layout.shape * factor)} of raw, which has only "
            f"{format_shape(raw.shape)}. Give its true place {way_out}, or its `voxel_size` there."
        )
    return CropPlacement(factor, corner)


def misfit(role: str, layout: Layout, raw: Layout) -> str:
    if layout.axes == raw.axes == "tyx" and layout.shape[1:] == raw.shape[1:]:
        return (
            f"it has {layout.shape[0]} frames, and raw has {raw.shape[0]}. Give both the same frames. "
            f"If these are raw's first ones, write `{role}: {{path: ..., offset: [0, 0]}}`."
            + (SOME_SECTIONS if role == "labels" else "")
        )
    cause = f"its {format_shape(layout.stored_shape)} is read as {layout.stored_axes}"
    cause += f", but raw's {format_shape(raw.stored_shape)} is read as {raw.stored_axes}."
    if layout.stored_shape == raw.stored_shape[1:]:
        return f"{cause} If raw's first axis is channels, give `axes: c{layout.stored_axes}`; else label all of it."
    if layout.axes != raw.axes or sorted(layout.shape) == sorted(raw.shape):
        return f"{cause} Save both with the same axes, in the same order."
    return (
        f"{cause} If it is a crop, write `{role}: {{path: ..., offset: [...]}}` in world units; "
        "if it is coarser, give its `voxel_size` there."
        + (SOME_SECTIONS if role == "labels" and raw.axes != "yx" and layout.shape[1:] == raw.shape[1:] else "")
    )
