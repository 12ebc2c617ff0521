"""A dataset's voxel size, offset and unit, from its section of the config and its files."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from voxmill.config.images.datasets import ImageDataset
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.planning.images.headers import Header
from voxmill.planning.images.plan import setting_of
from voxmill.volumes.geometry import SAME_SIZE, Geometry
from voxmill.volumes.layout import Layout
from voxmill.volumes.units import convert, parse_unit

NO_VOXEL_SIZE = "no voxel size was found, so voxels are taken for cubes. If they are not, give `voxel_size`."


def settle_geometry(
    name: str, dataset: ImageDataset, headers: dict[str, Header], layouts: dict[str, Layout]
) -> Geometry:
    """The config has the last word. Where it is silent, the files must agree."""
    units = {}
    for role, header in headers.items():
        with error_prefix(f"datasets.{name}.{setting_of(role)}: {header}"):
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
        with error_prefix(f"datasets.{name}.{setting}"):
            if given := getattr(dataset, setting):
                return layouts["raw"].ordered(given, default)
            fallback = (default,) * len(layouts["raw"].axes)
            stated = {"raw": fallback} if raw_has_default else {}
            for role, header in headers.items():
                if values := getattr(header.stored, setting):
                    stated[role] = layouts[role].ordered(convert(values, units[role], unit), default, from_file=True)
            first, tolerance = next(iter(stated.values()), fallback), 1e-6 if raw_has_default else SAME_SIZE
            if not all(np.allclose(values, first, tolerance, equal_nan=True) for values in stated.values()):
                listed = " and ".join(f"{format_shape(values)} for {role}" for role, values in stated.items())
                raise UserError(f"the files say {listed}. If they do lie on one another, give `{setting}`.")
            return first

    voxel_size = settle("voxel_size", 1.0, raw_has_default=False)
    if not all(0 < size < math.inf for size in voxel_size):
        raise UserError(
            f"datasets.{name}.voxel_size: {headers['raw']} says {format_shape(voxel_size)} ({layouts['raw'].axes}). "
            "Give the true size."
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
