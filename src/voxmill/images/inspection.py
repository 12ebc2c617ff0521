"""Inspecting a dataset: from its section of the config and its files' headers to checked items.

The arrays are described as their files have them. `voxmill.images.grid` then puts them on the network's grid.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.errors import UserError, error_prefix, format_shape, mention
from voxmill.images.alignment import CropPlacement, beside_raw, geometry_notes, misfit, place_beside, settle_geometry
from voxmill.images.dataset_config import CLASS_ROLE, AnnotatingSource, ImageDataset
from voxmill.images.discovery import find_lineage, find_locations
from voxmill.images.headers import (
    Coverage,
    Header,
    layout_beside,
    phantom_header,
    raw_layout,
    read_coverage,
    read_header,
    without_idle_channels,
)
from voxmill.images.plan import ROLES, kind_of, setting_of
from voxmill.io.readers import ArrayLocation
from voxmill.pipeline.hashing import HashCache
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout


class InspectedArray(NamedTuple):
    """One array of an item: its header, which of its axes is which, and where it lies in raw."""

    header: Header
    layout: Layout
    place: CropPlacement


@dataclass(frozen=True)
class InspectedItem:
    """One image, volume or video of a dataset, with the arrays that belong to it."""

    name: str
    arrays: dict[str, InspectedArray]
    """The item's arrays by role."""
    geometry: Geometry
    """The geometry of raw."""
    calibrated: bool
    """Whether a file or the config gave its voxel size."""
    lineage: Path | None
    """The table of a video's tracks, if it has one."""
    coverage: Coverage | None = None
    """Where its labels lie, if they cover only a part of it."""


class InspectedDataset(NamedTuple):
    """The items of a dataset, with notes for the user."""

    items: list[InspectedItem]
    notes: list[str]
    """What was assumed or overruled."""


def inspect_dataset(
    name: str, dataset: ImageDataset, downloads: Path, hashes: HashCache, likely_axes: str | None = None
) -> InspectedDataset:
    """Find a dataset's files, read their headers, and check that the arrays of each item fit together.

    `likely_axes` settles the axes where the files and the dataset leave them open.
    """
    origins, notes = find_locations(name, dataset, downloads, hashes, likely_axes)
    items = []
    for item, locations in origins.items():
        headers = _read_headers(name, dataset, locations, hashes)
        layouts: dict[str, Layout] = {}
        for role, header in headers.items():
            with error_prefix(header, key=f"datasets.{name}.{setting_of(role)}"):
                layouts[role] = _layout(role, dataset, headers, layouts, hashes, likely_axes)

        sources = dataset.sources()
        placed = {role for role in headers if getattr(sources.get(role), "is_placed", False)}
        aligned = {
            role: header
            for role, header in headers.items()
            if layouts[role].shape == layouts["raw"].shape and role not in placed
        }
        geometry = settle_geometry(name, dataset, aligned, layouts)
        calibrated = bool(dataset.voxel_size) or any(header.stored.voxel_size for header in aligned.values())
        arrays = {}
        for role, header in headers.items():
            with error_prefix(header, key=f"datasets.{name}.{setting_of(role)}"):
                place = CropPlacement.on(geometry)
                if role not in aligned:
                    place = place_beside(role, sources[role], headers, layouts, geometry, calibrated)
            arrays[role] = InspectedArray(header, layouts[role], place)
        with error_prefix(key=f"datasets.{name}.lineage"):
            lineage = find_lineage(dataset, locations.get("labels"), geometry, alone=not item)
        coverage = _coverage(name, dataset, arrays, hashes) if dataset.partial_role else None
        items.append(InspectedItem(item, arrays, geometry, calibrated, lineage, coverage))
        notes += geometry_notes(dataset, aligned, layouts["raw"], geometry)
    if empty := [item for item in items if item.coverage and not item.coverage.voxels]:
        role = dataset.partial_role or "labels"
        example = empty[0].arrays[role].header
        if len(empty) == len(items):
            raise UserError(
                f"{example} has no label, so nothing is annotated. Check the path.", key=f"datasets.{name}.{role}"
            )
        notes.append(f"{len(empty)} images have empty labels and are not used, such as {example}.")
        items = [item for item in items if item.coverage and item.coverage.voxels]
    return InspectedDataset(items, [f"{name}: {note}" for note in dict.fromkeys(notes)])


def _coverage(name: str, dataset: ImageDataset, arrays: dict[str, InspectedArray], hashes: HashCache) -> Coverage:
    """Return where the labels lie, or without those, where any class's file has some."""
    sources: dict[str, AnnotatingSource] = {
        CLASS_ROLE + class_name: source for class_name, source in dataset.classes.items()
    }
    if dataset.labels:
        sources = {"labels": dataset.labels}
    if len({arrays[role].layout.shape for role in sources}) > 1:
        raise UserError(
            "with `annotated`, these files need one shape. Save them alike.", key=f"datasets.{name}.classes"
        )
    parts = [
        read_coverage(arrays[role].header, arrays[role].layout, source, hashes) for role, source in sources.items()
    ]
    return Coverage([np.sum(profiles, axis=0).tolist() for profiles in zip(*(part.profiles for part in parts))])


def _read_headers(
    name: str, dataset: ImageDataset, origins: dict[str, ArrayLocation], hashes: HashCache
) -> dict[str, Header]:
    """Return the headers of one item's arrays, by role."""
    headers = {}
    if dataset.phantom:
        with error_prefix(key=f"datasets.{name}.phantom"):
            generated = ["raw"] if dataset.split == "predict" else ["raw", "labels"]
            headers = dict.fromkeys(generated, phantom_header(dataset.phantom))
    for role, origin in origins.items():
        with error_prefix(key=f"datasets.{name}.{setting_of(role)}"):
            headers[role] = read_header(origin, hashes)
            with error_prefix(origin):
                headers[role] = beside_raw(headers[role], headers["raw"])
    return headers


def _layout(
    role: str,
    dataset: ImageDataset,
    headers: dict[str, Header],
    layouts: dict[str, Layout],
    hashes: HashCache,
    likely_axes: str | None,
) -> Layout:
    """Return which axis of one array is which. For any role but raw, `layouts` must hold raw's already."""
    header = headers[role]
    if role == "raw":
        return without_idle_channels(header, raw_layout(dataset, headers, likely_axes), hashes)
    raw = layouts["raw"]
    layout = layout_beside(raw, headers["raw"], header)
    if layout.axes != raw.axes:
        raise UserError(misfit(role, layout, raw))
    if kind_of(role) not in ROLES:
        return layout
    layout = without_idle_channels(header, layout, hashes)
    if layout.channel_shape:
        cause = f"its shape {format_shape(header.shape)} has {layout.channels} channels"
        cause += f", and raw's {format_shape(raw.stored_shape)} is read as {raw.stored_axes}."
        if layout.stored_axes.endswith("c"):
            raise UserError(f"{cause} Convert the colours to one number for each voxel, as in a palette PNG.")
        raise UserError(f"{cause} If those are sections, give {mention('axes', 'zyx')}; else save it with one channel.")
    return layout
