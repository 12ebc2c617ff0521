"""A dataset's section of the config and its files' headers, to checked inputs."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from voxmill.config.schema import Dataset
from voxmill.errors import UserError, about, by
from voxmill.planning.headers import Header, phantom_header, read_header
from voxmill.planning.identity import Identities, stamp
from voxmill.planning.keys import key
from voxmill.planning.placement import geometry_notes, settle_geometry
from voxmill.planning.plan import ROLES, Input, setting_of
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes


class Inspection(NamedTuple):
    """A dataset's arrays by role, all of one extent and geometry, and what was assumed or overruled for that."""

    inputs: dict[str, Input]
    notes: list[str]


def inspect(name: str, dataset: Dataset, downloads: Path, identities: Identities) -> Inspection:
    headers = {}
    sources = {role: getattr(dataset, role) for role in ROLES} | dataset.arrays
    for role, source in sources.items():
        with about(f"datasets.{name}.{setting_of(role) if source else 'phantom'}"):
            if source:
                headers[role] = read_header(source, downloads, identities)
            elif dataset.phantom and (role == "raw" or (role == "labels" and dataset.split != "predict")):
                headers[role] = phantom_header(dataset.phantom)

    with about(f"datasets.{name}.raw: {headers['raw']}"):
        layouts = {"raw": _raw_layout(dataset, headers)}
    for role in list(headers)[1:]:
        with about(f"datasets.{name}.{setting_of(role)}: {headers[role]}"):
            layouts[role] = _layout_beside(layouts["raw"], headers["raw"].stored.axes, headers[role], role not in ROLES)
    geometry = settle_geometry(name, dataset, headers, layouts)

    inputs = {
        role: Input(
            role,
            key("prepare", role, header.identity, asdict(layouts[role]), asdict(geometry)),
            layouts[role],
            geometry,
            header.file,
            header.stored.name,
            stamp(header.stored.content),
            None if header.file else dataset.phantom,
        )
        for role, header in headers.items()
    }
    return Inspection(
        inputs, [f"{name}: {note}" for note in geometry_notes(dataset, headers, layouts["raw"], geometry)]
    )


def _raw_layout(dataset: Dataset, headers: dict[str, Header]) -> Layout:
    raw = headers["raw"]
    if dataset.axes:
        return Layout(dataset.axes.lower(), raw.shape)
    ndim = len(dataset.voxel_size or raw.stored.voxel_size or ())
    if not ndim and "labels" in headers and min(raw.shape) <= MOST_COLOURS:
        ndim = len(raw.shape) - 1 if len(headers["labels"].shape) == len(raw.shape) - 1 else 0
    if not ndim or ndim > min(len(raw.shape), 3) or (ndim == 2 and min(raw.shape) > MOST_COLOURS):
        # A voxel size for y and x alone does not make channels of a stack's sections.
        return Layout(name_axes(raw.shape, raw.stored.axes, None), raw.shape)
    return Layout(name_axes(raw.shape, raw.stored.axes, ndim), raw.shape)


def _layout_beside(raw: Layout, raw_stated: str | None, header: Header, with_channels: bool) -> Layout:
    """Other arrays have the axes that their file states, or else those of raw.

    Where they state what raw's file does, `axes` overrules them just as it overrules that.
    """
    stated, shape = header.stored.axes or "?", header.shape
    like_raw = [raw.stored_axes.replace("c", ""), raw.stored_axes, raw.axes]
    if raw_stated and stated in (raw_stated, raw_stated.replace("c", "")):
        stated = "?"
    if "?" not in stated and {axis for axis, n in zip(stated, shape) if n > 1} <= {*raw.axes, *"c" * with_channels}:
        axes = stated
    elif not (axes := next((axes for axes in like_raw if len(axes) == len(shape)), "")):
        axes = name_axes(shape, header.stored.axes, len(raw.axes) if len(shape) > len(raw.axes) else None)
    layout = Layout(axes, shape)
    as_read = f"raw's {by(raw.stored_shape)} is read as {raw.stored_axes}"
    if layout.channel_shape and not with_channels:
        cause = f"its shape {by(shape)} has {layout.length('c')} channels, and {as_read}."
        if axes.endswith("c"):
            raise UserError(f"{cause} Convert the colours to one number for each voxel.")
        raise UserError(f"{cause} If those are sections, give `axes: zyx`; else save it with one channel.")
    if layout.shape != raw.shape:
        if shape == raw.stored_shape[1:]:
            way_out = f"If raw's first axis is channels, give `axes: c{axes}`; else label all of it."
        else:
            way_out = "Save both with the same extent and order of axes; a `mask` can say which part is labelled."
        raise UserError(f"its {by(shape)} is read as {axes}, but {as_read}. {way_out}")
    return layout
