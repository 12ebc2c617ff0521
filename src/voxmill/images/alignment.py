"""A dataset's voxel size, offset and unit, from its section of the config and its files."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.images.dataset_config import ImageDataset, SourceConfig
from voxmill.images.headers import Header
from voxmill.images.plan import setting_of
from voxmill.volumes.geometry import SAME_SIZE, Geometry, convert, parse_unit
from voxmill.volumes.layout import Layout

NO_VOXEL_SIZE = "no voxel size was found, so voxels are taken for cubes. If they are not, give `voxel_size`."


def settle_geometry(
    name: str, dataset: ImageDataset, headers: dict[str, Header], layouts: dict[str, Layout]
) -> Geometry:
    """The config has the last word. Where it is silent, the files must agree."""
    units = {}
    for role, header in headers.items():
        with error_prefix(header, key=f"datasets.{name}.{setting_of(role)}"):
            overruled = dataset.unit and dataset.voxel_size and (dataset.offset or not header.stored.offset)
            try:
                units[role] = None if overruled else parse_unit(header.stored.unit)
            except UserError:
                needed = "`voxel_size`, `offset` and `unit`" if header.stored.offset else "`voxel_size` and `unit`"
                raise UserError(
                    f'it measures in "{header.stored.unit}", which voxmill cannot use. Give {needed}.'
                ) from None
    unit = dataset.unit or next(filter(None, units.values()), None)

    def settle(setting: str, default: float, raw_has_default: bool) -> tuple[float, ...]:
        with error_prefix(key=f"datasets.{name}.{setting}"):
            if given := getattr(dataset, setting):
                return layouts["raw"].ordered(given, default)
            fallback = (default,) * len(layouts["raw"].axes)
            stated = {"raw": fallback} if raw_has_default else {}
            for role, header in headers.items():
                if values := getattr(header.stored, setting):
                    stated[role] = layouts[role].ordered(convert(values, units[role], unit), default, from_file=True)
            first = next(iter(stated.values()), fallback)
            tolerance = 1e-6 if raw_has_default else SAME_SIZE
            if not all(np.allclose(values, first, tolerance, equal_nan=True) for values in stated.values()):
                listed = " and ".join(f"{format_shape(values)} for {role}" for role, values in stated.items())
                raise UserError(f"the files say {listed}. If they do lie on one another, give `{setting}`.")
            return first

    voxel_size = settle("voxel_size", 1.0, raw_has_default=False)
    if not all(0 < size < math.inf for size in voxel_size):
        raise UserError(
            f"{headers['raw']} says {format_shape(voxel_size)} ({layouts['raw'].axes}). Give the true size.",
            key=f"datasets.{name}.voxel_size",
        )
    return Geometry(layouts["raw"].axes, voxel_size, settle("offset", 0.0, raw_has_default=True), unit)


def geometry_notes(
    dataset: ImageDataset, headers: dict[str, Header], layout: Layout, geometry: Geometry
) -> Iterator[str]:
    raw = headers["raw"].stored
    if "t" in geometry.axes and not dataset.axes and not (headers["raw"].origin and headers["raw"].origin.stacked):
        yield "its file says that its frames are in time. If they are sections, give `axes` with z."
    if not dataset.voxel_size and not any(header.stored.voxel_size for header in headers.values()):
        if "z" in geometry.axes and not dataset.phantom:
            may_be_time = not dataset.axes and "z" not in (raw.axes or "")
            yield NO_VOXEL_SIZE + " If it is a video, give `axes: tyx`." * may_be_time
    elif dataset.voxel_size and raw.voxel_size:
        with suppress(UserError):
            stated = layout.ordered(convert(raw.voxel_size, parse_unit(raw.unit), geometry.unit), 1, from_file=True)
            if not np.allclose(stated, geometry.voxel_size, rtol=0.01, atol=0):
                sizes = f"{format_shape(geometry.voxel_size)} overrules the file's {format_shape(stated)}"
                yield f"`voxel_size` {sizes} ({geometry.axes}, in {geometry.unit or 'no unit'})."


# Where an array of another extent or voxel size lies in raw: a crop, or coarser labels.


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
    layout = layouts[role]
    raw = layouts["raw"]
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
    finer = np.minimum(factor, 1)
    way_out = f"in world units, as `{role}: {{path: ..., offset: [...]}}`"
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


# Whether the NIfTI files of one item lie on one another.


# Headers hold 32 bits, and programs round them further.
SAME_DIRECTION = 1e-3
SAME_PLACE_IN_VOXELS = 0.02


def beside_raw(header: Header, raw: Header) -> Header:
    """Return the header of an array beside raw, with raw's very offset if the two differ only by rounding.

    Raises a `UserError` if reading both by their headers could leave one mirrored or turned against the other.
    """
    ours = header.stored.orientation
    theirs = raw.stored.orientation
    if not ours and not theirs:
        return header
    if not ours or not theirs:
        raise UserError(
            f"only one of it and {raw} is NIfTI, so their orientations cannot be matched. Save both as NIfTI, "
            "with the same affine."
        )
    sizes = [np.linalg.norm(own.affine[:3, :3], axis=0) for own in (ours, theirs)]
    are_parallel = np.allclose(ours.affine[:3, :3] / sizes[0], theirs.affine[:3, :3] / sizes[1], 0, SAME_DIRECTION)
    start_together = np.allclose(ours.affine[:3, 3], theirs.affine[:3, 3], 0, SAME_PLACE_IN_VOXELS * sizes[1].min())
    if not are_parallel or (ours.code != theirs.code and not start_together):
        raise UserError(
            f"its affine ({ours.code}) does not put it on {raw} ({theirs.code}). If it was drawn on those voxels, "
            "save it with that file's affine. Otherwise resample it to that file."
        )
    if not start_together:
        return header
    offsets = dict(zip(raw.stored.axes or "", raw.stored.offset or ()))
    offset = tuple(offsets[axis] for axis in (header.stored.axes or "")[:3])
    return replace(header, stored=replace(header.stored, offset=offset))
