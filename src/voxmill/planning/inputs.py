"""A dataset's section of the config and its files' headers, to checked inputs."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from voxmill.config.schema import Dataset, Phantom, Source
from voxmill.errors import UserError, about, by
from voxmill.planning.downloads import fetch
from voxmill.planning.identity import Identities, stamp
from voxmill.planning.keys import key
from voxmill.planning.plan import Input
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes
from voxmill.volumes.readers import locate, open_stored
from voxmill.volumes.readers.stored import Stored, decoding
from voxmill.volumes.units import convert, parse_unit

LARGEST_PHANTOM = 2**24


@dataclass(frozen=True)
class _Header:
    stored: Stored
    identity: str
    file: Path | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.data.shape)

    def __str__(self) -> str:
        return str(self.file or "the phantom")


def inspect(name: str, dataset: Dataset, downloads: Path, identities: Identities) -> dict[str, Input]:
    """The dataset's arrays by role, all of one extent and geometry."""
    headers = {}
    for role in ("raw", "labels", "mask"):
        with about(f"datasets.{name}.{role if getattr(dataset, role) else 'phantom'}"):
            if source := getattr(dataset, role):
                headers[role] = _read_header(source, downloads, identities)
            elif dataset.phantom and (role == "raw" or (role == "labels" and dataset.split != "predict")):
                headers[role] = _phantom_header(dataset.phantom)

    with about(f"datasets.{name}.raw: {headers['raw']}"):
        layouts = {"raw": _raw_layout(dataset, headers)}
    for role in list(headers)[1:]:
        with about(f"datasets.{name}.{role}: {headers[role]}"):
            layouts[role] = _layout_beside(layouts["raw"], headers["raw"].stored.axes, headers[role])
    geometry = _geometry(name, dataset, headers, layouts)

    return {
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


def _read_header(source: Source, downloads: Path, identities: Identities) -> _Header:
    if source.url and source.sha256:
        file, array = fetch(source.url, source.sha256, downloads, identities), ""
    else:
        file, array = locate(Path(source.path or "").expanduser())
    with open_stored(file, source.array or array) as stored:
        shape, dtype = stored.data.shape, stored.data.dtype
        if dtype.kind not in "buif" or len(shape or ()) < 2 or 0 in shape:
            raise UserError(f"{file / stored.name} ({by(shape or ())}, {dtype}) is no image. Name another array.")
        with decoding(file):
            identity = identities.of(stored)
        return _Header(replace(stored, data=np.broadcast_to(np.zeros((), dtype), shape)), identity, file)


def _phantom_header(phantom: Phantom) -> _Header:
    if math.prod(phantom.shape) > LARGEST_PHANTOM or min(phantom.shape) < 2:
        raise UserError(f"give a shape of at most {LARGEST_PHANTOM:,} voxels, and at least 2 along each axis.")
    stored = Stored(np.broadcast_to(0, phantom.shape), axes="zyx"[-len(phantom.shape) :])
    return _Header(stored, key("phantom", phantom.model_dump()))


def _raw_layout(dataset: Dataset, headers: dict[str, _Header]) -> Layout:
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


def _layout_beside(raw: Layout, raw_stated: str | None, header: _Header) -> Layout:
    """Labels and masks have the axes that their file states, or else those of raw.

    Where they state what raw's file does, `axes` overrules them just as it overrules that.
    """
    stated, shape = header.stored.axes or "?", header.shape
    like_raw = [raw.stored_axes.replace("c", ""), raw.stored_axes, raw.axes]
    if raw_stated and stated in (raw_stated, raw_stated.replace("c", "")):
        stated = "?"
    if "?" not in stated and {axis for axis, n in zip(stated, shape) if n > 1} <= set(raw.axes):
        axes = stated
    elif not (axes := next((axes for axes in like_raw if len(axes) == len(shape)), "")):
        axes = name_axes(shape, header.stored.axes, len(raw.axes) if len(shape) > len(raw.axes) else None)
    layout = Layout(axes, shape)
    if layout.channel_shape:
        raise UserError(
            f"its shape {by(shape)} has {layout.length('c')} channels beside raw's {by(raw.shape)} voxels. "
            "Save it with one value for each voxel, or if those are sections, give `axes: zyx`."
        )
    if layout.shape != raw.shape:
        raise UserError(
            f"it has {by(layout.shape)} voxels, but raw has {by(raw.shape)} ({raw.axes}). "
            "Give arrays of the same extent; a `mask` can say which part is labelled."
        )
    return layout


def _geometry(name: str, dataset: Dataset, headers: dict[str, _Header], layouts: dict[str, Layout]) -> Geometry:
    """The config has the last word. Where it is silent, the files must agree."""
    units = {}
    for role, header in headers.items():
        with about(f"datasets.{name}.{role}: {header}"):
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
        with about(f"datasets.{name}.{setting}"):
            if given := getattr(dataset, setting):
                return layouts["raw"].ordered(given)
            fallback = (default,) * len(layouts["raw"].axes)
            stated = {"raw": fallback} if raw_has_default else {}
            for role, header in headers.items():
                if values := getattr(header.stored, setting):
                    stated[role] = convert(layouts[role].ordered(values, from_file=True), units[role], unit)
            if len(set(stated.values())) > 1:
                listed = " and ".join(f"{by(values)} for {role}" for role, values in stated.items())
                raise UserError(f"the files say {listed}. If they do lie on one another, give `{setting}`.")
            return next(iter(stated.values()), fallback)

    voxel_size = settle("voxel_size", 1.0, raw_has_default=False)
    if not all(0 < size < math.inf for size in voxel_size):
        raise UserError(f"datasets.{name}.voxel_size: the file says {by(voxel_size)}. Give the true size.")
    return Geometry(layouts["raw"].axes, voxel_size, settle("offset", 0.0, raw_has_default=True), unit)
