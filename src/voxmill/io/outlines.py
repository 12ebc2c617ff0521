"""Labels that are stored as outlines, and drawing them into an array on the image that they belong to.

Coordinates count in pixels from the image's corner, so the first pixel's centre is at (0.5, 0.5). A pixel belongs to an
outline if its centre does.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxmill.errors import UserError, format_shape
from voxmill.io.lazy_arrays import LazyArray
from voxmill.volumes.box import Box, Point
from voxmill.volumes.ids import Overlaps
from voxmill.volumes.section_joining import SectionNumbering

UNCLASSIFIED = "unclassified"
# Outlines in neighbouring planes are of one object from this IoU on. It is low, since an object's ends are small.
LEAST_IOU = 0.1


@dataclass(frozen=True, eq=False)
class Outline:
    """The outline of one object or region in one plane."""

    name: str
    rings: list[np.ndarray]
    """Its closed polygons, each with y and x for every corner. One within another is a hole. A line has none."""
    class_name: str = UNCLASSIFIED
    kind: str = ""
    """What its program takes it for, such as a cell or an annotation. It can be chosen by this as by its class."""
    section: int | None = None
    frame: int | None = None
    plane: int | None = None
    """Its place among all planes of a stack, in which channels vary fastest. All three count from 0."""
    only_by_kind: bool = False
    """Whether it is a part of another outline, such as a cell's nucleus, and is drawn only if it is chosen."""

    def is_chosen_by(self, name: str) -> bool:
        """Return whether the name of a class or a kind stands for it. No name at all stands for all but parts."""
        if self.only_by_kind:
            return name.casefold() == self.kind
        # QuPath derives a class such as "Tumor: Positive" from the one before the colon.
        is_derived = self.class_name.casefold().startswith(f"{name.casefold()}:")
        return is_derived or name.casefold() in ("", self.class_name.casefold(), self.kind.casefold())

    @cached_property
    def box(self) -> Box:
        """The pixels that it may cover."""
        corners = np.concatenate(self.rings)
        return Box(tuple(map(int, np.floor(corners.min(axis=0)))), tuple(map(int, np.ceil(corners.max(axis=0)))))

    def covers(self, box: Box) -> np.ndarray:
        """Return which pixels of a box it covers: those that an odd number of its edges lie to the left of.

        >>> Outline("", [np.array([[0, 1], [0, 3], [1, 3], [1, 1]])]).covers(Box.of((2, 4))).astype(int)
        array([[0, 1, 1, 0],
               [0, 0, 0, 0]])
        """
        height, width = box.shape
        # From here on, the centres of pixels are at whole numbers.
        starts = np.concatenate(self.rings) - np.add(box.start, 0.5)
        ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in self.rings]) - np.add(box.start, 0.5)
        first_rows, row_stops = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, height).astype(int)
        counts = row_stops - first_rows
        edges = np.repeat(np.arange(len(starts)), counts)
        rows = first_rows[edges] + np.arange(len(edges)) - np.repeat(np.cumsum(counts) - counts, counts)
        rise, run = (ends - starts)[edges].T
        columns = starts[edges, 1] + (rows - starts[edges, 0]) * run / rise
        crossings = np.zeros((height, width + 1), np.uint8)
        np.bitwise_xor.at(crossings, (rows, np.ceil(columns).clip(0, width).astype(int)), 1)
        return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)


@dataclass(frozen=True)
class Canvas:
    """The image that outlines are drawn on."""

    axes: str
    shape: Point
    as_region: bool = False
    """Whether all outlines get the value 1, as for a class or a mask, and not an id each."""
    channels: int = 1
    """The number of channels that are planes of their own, unlike the colours of a picture."""

    def place_of(self, outline: Outline) -> Point:
        """Return the frame and the section that an outline lies in, as far as the image has such."""
        outer = self.shape[:-2]
        stated = [place for place in (outline.frame, outline.section) if place is not None]
        if not outer:
            return ()
        if stated:
            # With one axis, it does not matter which of the two the program took it for.
            place = (outline.frame or 0, outline.section or 0) if len(outer) == 2 else (max(stated),)
        elif outline.plane is not None:
            plane = outline.plane // self.channels
            place = divmod(plane, outer[1]) if len(outer) == 2 else (plane,)
        else:
            raise UserError(
                f'the outline "{outline.name}" does not say in which plane of the stack it lies. In ImageJ, set its '
                "position under Properties in the ROI Manager. Or give a file of outlines for each plane."
            )
        if not all(0 <= index < side for index, side in zip(place, outer)):
            raise UserError(
                f'the outline "{outline.name}" lies in plane {format_shape(np.add(place, 1))}, and the image has only '
                f"{format_shape(outer)}. Give the image that it was drawn on."
            )
        return place


class Drawing(LazyArray):
    """Outlines as an array of ids, which follow their order. Where outlines overlap, the smaller one is seen.

    In a stack, an outline gets the id of one that it overlaps in the plane before, since an object is outlined in
    each of its planes.
    """

    def __init__(self, outlines: list[Outline], canvas: Canvas) -> None:
        super().__init__(canvas.shape, np.uint8 if canvas.as_region else np.uint32)
        self.canvas = canvas
        self.whole_plane = Box.of(canvas.shape[-2:])
        self.planes = defaultdict[Point, list[tuple[int, Outline]]](list)
        for id_, outline in enumerate(outlines, start=1):
            self._check(outline)
            self.planes[canvas.place_of(outline)].append((id_, outline))
        for numbered in self.planes.values():
            numbered.sort(key=lambda pair: -pair[1].box.size)
        places = {(each.frame or 0, each.section or 0, (each.plane or 0) // canvas.channels) for each in outlines}
        if len(canvas.shape) == 2 and len(places) > 1:
            raise UserError("its outlines lie in several planes, and the image has one. Give the stack they belong to.")

    def _check(self, outline: Outline) -> None:
        if not outline.rings:
            raise UserError(
                f'"{outline.name}" is a line or a point, and encloses nothing. Delete it, or outline its object.'
            )
        if outline.box.size and not (outline.box & self.whole_plane).size:
            raise UserError(
                f'the outline "{outline.name}" begins at y, x = {list(outline.box.start)}, outside the image of '
                f"{format_shape(self.whole_plane.shape)} pixels. Give the whole image that it was drawn on."
            )

    def read(self, box: Box) -> np.ndarray:
        """Draw the outlines that reach into a box."""
        values = np.zeros(box.shape, self.dtype)
        for position in np.ndindex(box.shape[:-2]):
            place = tuple(map(int, np.add(position, box.start[:-2])))
            ids = self._draw(place, Box(box.start[-2:], box.stop[-2:]))
            if self.canvas.as_region:
                values[position] = ids != 0
            else:
                values[position] = self._joined_ids[ids] if place else ids
        return values

    def _draw(self, place: Point, box: Box) -> np.ndarray:
        ids = np.zeros(box.shape, np.uint32)
        numbered = self.planes.get(place)
        if not numbered:
            return ids
        starts, stops = self._corners[place]
        for number in np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1)):
            id_, outline = numbered[number]
            shared = outline.box & box
            ids[shared.relative_to(box).index][outline.covers(shared)] = id_
        return ids

    @cached_property
    def _corners(self) -> dict[Point, np.ndarray]:
        """For each plane, the starts and the stops of its outlines' boxes. A slide has too many to try each in turn."""
        return {
            place: np.array([[outline.box.start, outline.box.stop] for _, outline in numbered]).swapaxes(0, 1)
            for place, numbered in self.planes.items()
        }

    @cached_property
    def _joined_ids(self) -> np.ndarray:
        """The id of the object that each outline of a stack belongs to, by the outline's own."""
        joined = np.zeros(1 + sum(map(len, self.planes.values())), np.uint32)
        numbering = SectionNumbering(LEAST_IOU)
        for place in sorted(self.planes):
            before = self._draw((*place[:-1], place[-1] - 1), self.whole_plane)
            old_ids, new_ids = numbering.add(Overlaps.of(before, self._draw(place, self.whole_plane)))
            joined[old_ids] = new_ids
        return joined
