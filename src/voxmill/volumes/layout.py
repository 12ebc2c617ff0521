"""The mapping from a file's order of axes to voxmill's: channels, if there are several, and then (t,) (z,) y, x."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from voxmill.errors import UserError, format_shape, mention
from voxmill.volumes.box import Box, Point

# An unnamed axis this short could be colours as well as sections.
MOST_COLOURS = 4
# The orders of axes that an array may be taken to have, and those that are only offered to the user.
USUAL_ORDERS = ("yx", "zyx", "cyx", "yxc", "czyx", "zyxc", "zcyx")
ORDERS_WITH_TIME = ("tzyx", "tcyx", "tczyx", "tzcyx", "tzyxc")


@dataclass(frozen=True)
class Layout:
    """An array's axes and shape as stored. Axes of length 1, but for y and x, are dropped on reading."""

    stored_axes: str
    stored_shape: Point
    picked: tuple[int, ...] | None = None
    """The stored channels to read, or `None` for all in their stored order."""
    fixed: tuple[tuple[str, int], ...] = ()
    """The index along t, z or both, if only one slice of the array is read."""

    def __post_init__(self) -> None:
        axes = self.stored_axes
        shape = self.stored_shape
        if len(axes) != len(shape):
            raise UserError(
                f'"{axes}" does not fit the shape {format_shape(shape)}. '
                f"Give {mention('axes')} one letter for each axis."
            )
        if not set("yx") <= set(axes) <= set("tczyx") or len(set(axes)) < len(axes):
            raise UserError(
                f'"{axes}" are no axes of an image. Give {mention("axes")} with y and x, and perhaps t, z and c.'
            )

    def keyed(self) -> dict[str, Any]:
        """Return what goes into the key of the prepared array."""
        return {name: value for name, value in asdict(self).items() if name != "fixed" or value}

    def length(self, axis: str) -> int:
        """Return the stored length of an axis, or 1 if the array lacks it."""
        return dict(zip(self.stored_axes, self.stored_shape)).get(axis, 1)

    @property
    def axes(self) -> str:
        """The axes after reading, without channels: "yx", "zyx", "tyx" or "tzyx"."""
        return "".join(axis for axis in "tz" if self.length(axis) > 1 and axis not in dict(self.fixed)) + "yx"

    @property
    def shape(self) -> Point:
        """The shape after reading, without channels."""
        return tuple(map(self.length, self.axes))

    @property
    def channels(self) -> int:
        """The number of channels that are read."""
        return len(self.picked) if self.picked else self.length("c")

    @property
    def channel_shape(self) -> Point:
        """The shape of the channel axis: `(channels,)`, or `()` for a single channel."""
        return (self.channels,) if self.channels > 1 else ()

    def ordered(self, values: Sequence[float], time: float, from_file: bool = False) -> tuple[float, ...]:
        """Bring a value for each spatial axis from the stored order to voxmill's, with `time` for a time axis.

        Values that come from a file may also have an entry for every stored axis.
        """
        space = [axis for axis in self.stored_axes if axis in "zyx"]
        for axes in (space, [axis for axis in space if axis in self.axes], self.stored_axes if from_file else ""):
            if len(axes) == len(values):
                return tuple(time if axis == "t" else dict(zip(axes, values))[axis] for axis in self.axes)
        raise UserError(f"{format_shape(values)} does not fit the data. Give one number each for {', '.join(space)}.")

    def read(self, data: Any, box: Box) -> np.ndarray:
        """Read a box from the stored array, and return it in voxmill's order of axes."""
        spans = dict(zip(self.axes, box.index[1:]))
        channels = self.picked or range(self.length("c"))
        if self.length("c") > 1:
            spans["c"] = slice(min(channels), max(channels) + 1)
        index = dict(self.fixed) | spans
        values = np.asarray(data[tuple(index.get(axis, 0) for axis in self.stored_axes)])
        kept = [axis for axis in self.stored_axes if axis in spans]
        values = values.transpose([kept.index(axis) for axis in "ctzyx" if axis in kept])
        if self.picked:
            among_read = np.subtract(channels, min(channels))
            values = values.reshape(-1, *box.shape)[among_read].reshape(self.channel_shape + box.shape)
        return values


def name_axes(shape: Point, stated: str | None, ndim: int | None) -> str:
    """Name the axes that a file does not, where its shape leaves one reading.

    `stated` has "?" for an unnamed axis, and `ndim` is the number of spatial axes, if that is known.

    >>> name_axes((40, 64, 64), None, None), name_axes((64, 64, 3), None, 2), name_axes((9, 8, 8, 3), "?yxc", None)
    ('zyx', 'yxc', 'zyxc')
    """
    stated = stated or "?" * len(shape)
    if "?" not in stated:
        return stated

    orders = list(USUAL_ORDERS)
    if {"y", "x"} <= set(stated):
        fillings = itertools.permutations(sorted(set("zc") - set(stated), reverse=True), stated.count("?"))
        orders += [stated.replace("?", "{}").format(*letters) for letters in fillings]

    def fits(axes: str) -> bool:
        return len(axes) == len(shape) and all(known in ("?", axis) for known, axis in zip(stated, axes))

    possible = [axes for axes in dict.fromkeys(orders) if fits(axes) and ndim in (None, len(axes.replace("c", "")))]
    few_channels = [axes for axes in possible if dict(zip(axes, shape)).get("c", 1) <= MOST_COLOURS]
    readings = few_channels or possible
    # Readings that differ only in the name of an axis of length 1 give the same array.
    distinct = {tuple(axis for axis, side in zip(axes, shape) if side > 1) for axes in readings}
    if len(distinct) == 1:
        return readings[0]
    if offered := [*readings, *filter(fits, ORDERS_WITH_TIME)]:
        choices = " or ".join(mention("axes", axes) for axes in offered)
    else:
        choices = f"{mention('axes')}, with t, z, y, x, and c for channels"
    raise UserError(f"the file does not say what the axes of its shape {format_shape(shape)} are. Give {choices}.")
