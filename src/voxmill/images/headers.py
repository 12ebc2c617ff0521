"""What is known of an input array before it is prepared: its header, its axes, and what its labels cover.

Which axis is which follows from the config, the array's file, and the arrays beside it. Two facts take reading the
values, once: whether a colour image is really grey, and where labels lie that `annotated` says are partial.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError, current_interface, format_shape, mention
from voxmill.images.dataset_config import AnnotatingSource, ImageDataset, Phantom
from voxmill.images.plan import kind_of
from voxmill.io.readers import ArrayLocation
from voxmill.io.stored import StoredArray, wrap_read_errors
from voxmill.pipeline.hashing import HashCache, digest, file_stamp
from voxmill.targets.labels import labelled_voxels
from voxmill.targets.partial_labels import profiles_of, section_axis, thickness
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes

LARGEST_PHANTOM = 2**24
# Raise this when the same settings generate another phantom.
PHANTOM_VERSION = 1
VOXELS_COMPARED_AT_ONCE = 2**22
LARGEST_MASK_READ = 2**30
# Objects that are outlined in no more sections than this are not taken to end there.
OUTLINED_IN_SECTIONS = 2


@dataclass(frozen=True)
class Header:
    """The description of one input array, without its values."""

    stored: StoredArray
    """What the file says of the array. Its `data` is a placeholder of the right shape and type."""
    identity: str
    """A hash of the array's content."""
    origin: ArrayLocation | None = None
    """Where the array is, or `None` for a phantom."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape as it is stored."""
        return tuple(self.stored.data.shape)

    @cached_property
    def stamp(self) -> str:
        """A hash of its files' sizes and times, which shows whether they change after planning."""
        return file_stamp(self.stored.content)

    def __str__(self) -> str:
        return str(self.origin or "the phantom")


class Coverage(NamedTuple):
    """Where the labelled voxels of one array lie, in its file's voxels."""

    profiles: list[list[int]]
    """For each axis, the number of labelled voxels in each plane across it."""

    @property
    def voxels(self) -> int:
        """The number of labelled voxels."""
        return sum(self.profiles[0])


def read_header(origin: ArrayLocation, hashes: HashCache) -> Header:
    """Return the header of an array, or refuse an array that is no image."""
    with origin.open() as stored:
        shape = stored.data.shape
        dtype = stored.data.dtype
        file = origin.files[0]
        if dtype.kind not in "buif" or len(shape or ()) < 2 or 0 in shape:
            raise UserError(
                f"{file / stored.name} ({format_shape(shape or ())}, {dtype}) is no image. Name another array."
            )
        with wrap_read_errors(file):
            identity = hashes.of(stored)
        for part in (origin, *origin.further_channels):
            if part.url:
                with replace(part, further_channels=()).open() as remote:
                    identity = digest(identity, remote.data.fingerprint())
        if origin.places:
            identity = digest(identity, origin.places)
        if stored.reading:
            identity = digest(identity, stored.reading)
        location = origin if origin.stacked else replace(origin, array=stored.name)
        placeholder = np.broadcast_to(np.zeros((), dtype), shape)
        return Header(replace(stored, data=placeholder), identity, location)


def phantom_header(phantom: Phantom) -> Header:
    """Return the header of a phantom's arrays, without generating them."""
    if math.prod(phantom.shape) > LARGEST_PHANTOM or min(phantom.shape) < 2:
        raise UserError(f"give a shape of at most {LARGEST_PHANTOM:,} voxels, and at least 2 along each axis.")
    stored = StoredArray(np.broadcast_to(0, phantom.shape), axes="zyx"[-len(phantom.shape) :])
    return Header(stored, digest("phantom", PHANTOM_VERSION, phantom.model_dump()))


def without_idle_channels(header: Header, layout: Layout, hashes: HashCache) -> Layout:
    """Return the layout without the channels that hold nothing.

    Grey that was saved as RGB is one channel, and an alpha channel that is opaque throughout is dropped.
    """
    origin = header.origin
    if not origin or layout.channels not in (3, 4):
        return layout

    def count() -> str:
        is_grey = is_opaque = True
        with origin.open() as stored, wrap_read_errors(origin.files[0]):
            opaque = np.iinfo(stored.data.dtype).max if stored.data.dtype.kind in "iu" else 1
            for box in Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE)):
                values = layout.read(stored.data, box)
                is_grey &= bool((values[1:3] == values[0]).all())
                is_opaque &= bool((values[3:] == opaque).all())
                if not is_opaque or (not is_grey and layout.channels == 3):
                    break
        if not is_opaque:
            return "4"
        return "1" if is_grey else "3"

    used = int(
        hashes.fact(
            header.stored.content, f"{header.identity} {origin.array} {layout.stored_axes} {origin.as_ids}", count
        )
    )
    return layout if used == layout.channels else replace(layout, picked=tuple(range(used)))


def raw_layout(dataset: ImageDataset, headers: dict[str, Header], likely_axes: str | None) -> Layout:
    """Return which of raw's axes is which: as the config says, or else as its file and its labels suggest."""
    raw = headers["raw"]
    if dataset.axes:
        axes = _with_the_files_channels(dataset.axes.lower(), raw)
        if axes in ("yx", "zyx") and len(axes) < len(raw.shape):
            slicing = "move it to the top of the config" if current_interface().has_config else "leave it out"
            raise UserError(
                f'"{axes}" does not fit the shape {format_shape(raw.shape)}. Give {mention("axes")} one letter for '
                f"each axis. For a network that takes one slice at a time, {slicing}."
            )
        return Layout(axes, raw.shape)
    stated_sizes = len(dataset.voxel_size or raw.stored.voxel_size or ())
    axes = _axes_by_labels(headers, stated_sizes) or ""
    if likely_axes == "tzyx":
        is_unnamed = len(raw.shape) == 4 and (raw.stored.axes or "??").startswith("??")
        # An axis so short might be channels.
        axes = axes or ("tzyx" if is_unnamed and min(raw.shape) > MOST_COLOURS else "")
        likely_axes = "zyx"
    if not axes:
        has_channels = dataset.raw and dataset.raw.channels and not raw.stored.channel_names
        ndim = _spatial_axes(stated_sizes or len(likely_axes or ()), headers)
        if has_channels and len(raw.shape) in (3, 4):
            ndim = len(raw.shape) - 1
        axes = name_axes(raw.shape, raw.stored.axes, ndim)
    is_video = "t" in (likely_axes or "") and "z" not in (raw.stored.axes or "") and "t" not in axes
    return Layout(axes.replace("z", "t") if is_video else axes, raw.shape)


def _axes_by_labels(headers: dict[str, Header], stated_sizes: int) -> str | None:
    """Return raw's axes if its file leaves them open, and the shape of the labels settles them.

    Labels have no channels. So the one axis that they lack is raw's channels, and four that they share are tzyx.
    """
    raw = headers["raw"]
    stated = raw.stored.axes or "?" * len(raw.shape)
    labels = next((header for role, header in headers.items() if kind_of(role) == "labels"), None)
    if "?" not in stated or not labels or 1 in labels.shape or not 2 <= len(labels.shape) <= 4:
        return None
    if stated_sizes not in (0, min(len(labels.shape), 3)):
        return None
    space = "tzyx"[-len(labels.shape) :]
    readings = [space] if raw.shape == labels.shape and len(space) == 4 and raw.shape[-1] > MOST_COLOURS else []
    for axis in range(len(raw.shape)):
        if raw.shape[:axis] + raw.shape[axis + 1 :] == labels.shape:
            readings.append(f"{space[:axis]}c{space[axis:]}")
    readings = [axes for axes in readings if all(known in ("?", axis) for known, axis in zip(stated, axes))]
    return readings[0] if len(readings) == 1 and "ycx" not in readings[0] else None


def layout_beside(raw: Layout, raw_header: Header, header: Header) -> Layout:
    """Return the layout of an array beside raw: that of raw, unless the array's own file names other axes."""
    stated = header.stored.axes or ""
    raw_stated = raw_header.stored.axes or ""
    like_raw = _following(raw, header)
    # What overrules raw's file overrules a file that says the same.
    if not stated.strip("?") or stated in (raw_stated, _spatial(raw_stated)):
        return like_raw

    as_stated = like_raw
    with suppress(UserError):
        as_stated = Layout(name_axes(header.shape, stated, len(raw.axes)), header.shape)
    if not _spatial(stated).endswith("yx") and "?" in stated and {"y", "x"} <= set(stated):
        # It names y and x in an order of its own, as MATLAB does. What is left is raw's sections or frames.
        return (
            replace(as_stated, stored_axes=as_stated.stored_axes.replace("z", raw.axes[0]))
            if len(raw.axes) == 3
            else as_stated
        )
    if as_stated.axes != raw.axes:
        # Programs call the sections of a stack channels or frames, when they do not know.
        return like_raw
    if "?" not in stated or (_fits(as_stated, raw) and not _fits(like_raw, raw)):
        return as_stated
    if raw_stated and _fits(as_stated, raw) and _order(as_stated) != _order(like_raw):
        raise UserError(
            f"its {format_shape(header.shape)} could be {as_stated.stored_axes}, as its format suggests, "
            f"or {like_raw.stored_axes}, like raw. "
            "Save it in a file that names all its axes, such as an ImageJ TIFF."
        )
    return like_raw


def _with_the_files_channels(axes: str, raw: Header) -> str:
    """Return the config's `axes`, with the channel axis where the file has one.

    `axes` need not name channels that the file names. It may name some that a grey image of a collection lacks.
    """
    stated = raw.stored.axes or "?"
    spatial = _spatial(axes)
    is_stack = bool(raw.origin and raw.origin.stacked)
    if stated.count("c") == 1 and len(spatial) == len(stated) - 1 and (axes == spatial or is_stack):
        channel_axis = stated.index("c")
        return f"{spatial[:channel_axis]}c{spatial[channel_axis:]}"
    return spatial if len(spatial) == len(stated) and not set(stated) & set("c?") else axes


def _spatial_axes(hint: int, headers: dict[str, Header]) -> int | None:
    """Return how many spatial axes raw has, or `None` if neither the hint nor the labels tell."""
    shape = headers["raw"].shape
    may_have_colours = min(shape) <= MOST_COLOURS
    labels = [header for role, header in headers.items() if kind_of(role) == "labels"]
    if not hint and may_have_colours and labels and len(labels[0].shape) == len(shape) - 1:
        hint = len(shape) - 1
    # A voxel size for y and x alone does not make channels of a stack's sections.
    return hint if 0 < hint <= min(len(shape), 3) and (hint == 3 or may_have_colours) else None


def _following(raw: Layout, header: Header) -> Layout:
    """Return a layout with the axes in raw's order, with or without raw's channels and its axes of length 1."""
    shape = header.shape
    long_axes = iter(_order(raw))
    readings = [_spatial(raw.stored_axes), raw.stored_axes, raw.axes]
    if sum(side > 1 for side in shape) == len(_order(raw)):
        idle_axes = (axis for axis in "czt" if axis not in raw.axes)
        readings.append("".join(next(long_axes) if side > 1 else next(idle_axes, "") for side in shape))
    layouts = []
    for axes in readings:
        with suppress(UserError):
            layouts.append(Layout(axes, shape))
    fitting = [layout for layout in layouts if _fits(layout, raw)]
    with_same_axes = [layout for layout in layouts if layout.axes == raw.axes]
    if layouts:
        return (fitting or with_same_axes or layouts)[0]
    return Layout(name_axes(shape, header.stored.axes, len(raw.axes) if len(shape) > len(raw.axes) else None), shape)


def _fits(layout: Layout, raw: Layout) -> bool:
    return (layout.axes, layout.shape) == (raw.axes, raw.shape)


def _order(layout: Layout) -> str:
    """Return the layout's axes of space and time, in the order in which they are stored."""
    return "".join(axis for axis in layout.stored_axes if axis in layout.axes)


def _spatial(axes: str) -> str:
    return axes.replace("c", "")


def read_coverages(
    header: Header, layouts: Sequence[Layout], source: AnnotatingSource, hashes: HashCache
) -> list[Coverage]:
    """Return where the labelled voxels lie in an array, or in each of its slices. The answer is cached."""
    options = source.options()
    origin = header.origin
    assert origin

    def count(data: Any, layout: Layout) -> list[list[int]]:
        profiles = [np.zeros(side, np.int64) for side in layout.shape]
        for box in Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE)):
            inside = labelled_voxels(layout.read(data, box), options)
            if origin.places and layout.fixed:
                inside &= layout.fixed[0][1] in origin.places
            elif origin.places:
                inside[~np.isin(range(box.start[0], box.stop[0]), origin.places)] = False
            for profile, span, counts in zip(profiles, box.index[1:], profiles_of(inside)):
                profile[span] += counts
        return [profile.tolist() for profile in profiles]

    def count_all() -> str:
        with origin.open() as stored, wrap_read_errors(origin.files[0]):
            return json.dumps([count(stored.data, layout) for layout in layouts])

    question = f"coverages of {header.identity} {origin.array} as {layouts} with {options}"
    return list(map(Coverage, json.loads(hashes.fact(header.stored.content, question, count_all))))


def annotated_sections(annotated: str | None, coverage: Coverage | None, axes: str) -> dict[str, Any]:
    """Return the axis and the numbers of the annotated sections in the file, or nothing if all sections count."""
    if annotated not in ("sections", "objects") or not coverage or not coverage.voxels or len(axes) == 2:
        return {}
    profiles = [np.array(profile) for profile in coverage.profiles]
    axis = 0 if "t" in axes else section_axis(profiles)
    if annotated == "objects" and "t" not in axes and thickness(profiles[axis]) > OUTLINED_IN_SECTIONS:
        return {}
    return {"section_axis": axis, "sections": np.flatnonzero(profiles[axis]).tolist()}


def masked_share(header: Header, layout: Layout, hashes: HashCache) -> float:
    """Return the share of a mask's voxels that are inside it, or 1 if it is too large to read. The answer is cached."""
    origin = header.origin
    if not origin or math.prod(layout.shape) > LARGEST_MASK_READ:
        return 1

    def measure() -> str:
        with origin.open() as stored, wrap_read_errors(origin.files[0]):
            boxes = Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE))
            return str(sum(np.count_nonzero(layout.read(stored.data, box)) for box in boxes))

    return int(hashes.fact(header.stored.content, f"inside {header.identity} as {layout}", measure)) / math.prod(
        layout.shape
    )
