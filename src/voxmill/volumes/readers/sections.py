"""Files of one section each, as one array."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.volumes.box import Box
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes
from voxmill.volumes.readers.stored import StoredArray, wrap_read_errors

if TYPE_CHECKING:
    from voxmill.volumes.readers import ArrayLocation


class _Stack:
    """Channels come last. Each section is decoded at its first use, into a temporary file rather than into memory."""

    def __init__(
        self, sections: dict[int, tuple["ArrayLocation", Layout]], shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.sections, self.shape, self.dtype = sections, shape, dtype
        self.waiting = set(sections)

    @cached_property
    def _values(self) -> np.ndarray:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, self.dtype, "w+", shape=self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        for number in sorted(self.waiting.intersection(np.atleast_1d(range(self.shape[0])[index[0]]))):
            (section, layout), target = self.sections[number], np.atleast_3d(self._values[number])
            with section.open() as stored, wrap_read_errors(section.files[0]):
                values = layout.read(stored.data, Box.of(layout.shape)).reshape(-1, *layout.shape)
            # Grey among colour is repeated, and the alpha of some among those without is dropped.
            target[...] = np.moveaxis(values[: target.shape[-1]], 0, -1)
            self.waiting.remove(number)
        return self._values[index]


def stack_of(sections: Sequence["ArrayLocation"], axis: str, places: Sequence[int], length: int) -> StoredArray:
    """Return a stack of that length along the axis, with the sections at those places."""
    layouts, found, parts = [], [], "frames" if axis == "t" else "sections"
    for section in sections:
        with section.open() as stored, error_prefix(section):
            if not is_flat(stored) and not _may_have_channels(stored):
                raise UserError(
                    f"its shape {format_shape(stored.data.shape)} is no single section. Name only sections."
                )
            layouts.append(Layout(name_axes(tuple(stored.data.shape), stored.axes, 2), tuple(stored.data.shape)))
            found.append((stored, stored.data.dtype.newbyteorder("=")))
        ours, first = (f"{format_shape(layouts[n].shape)} of {found[n][1]}" for n in (-1, 0))
        if layouts[-1].shape != layouts[0].shape or (not section.as_ids and ours != first):
            raise UserError(
                f"{section} has {ours}, but {sections[0].files[0].name} has {first}. "
                f"Save all {parts} alike, or if they are separate images, give `axes: yx`."
            )

    counts = {layout.channels for layout in layouts}
    if len(counts) > 1 and not counts <= {1, 3, 4}:
        raise UserError(f"its {parts} have {' or '.join(map(str, sorted(counts)))} channels. Save them alike.")
    channels = min(counts - {1}, default=1)
    stored, dtype = found[0][0], np.result_type(*{dtype for _, dtype in found})
    if dtype.kind == "f" and all(own.kind != "f" for _, own in found):
        raise UserError("some of its sections are uint64 and others signed, and no type holds both. Save them alike.")
    shape = (length, *layouts[0].shape, channels) if channels > 1 else (length, *layouts[0].shape)
    size = stored.voxel_size and len(stored.voxel_size) == 2 and (*[np.nan] * (axis == "z"), *stored.voxel_size)
    return replace(
        stored,
        data=_Stack(dict(zip(places, zip(sections, layouts))), shape, dtype),
        axes=f"{axis}yx{'c' * (channels > 1)}",
        voxel_size=size or None,
        offset=None,
        content=tuple(path for stored, _ in found for path in stored.content),
        shares_file=False,
        decoded_whole=False,
        orientation=None,
    )


def is_flat(stored: StoredArray) -> bool:
    axes = stored.axes or "?" * len(stored.data.shape)
    return sum(side > 1 and axis != "c" for axis, side in zip(axes, stored.data.shape)) <= 2


def _may_have_channels(stored: StoredArray) -> bool:
    return len(stored.data.shape) == 3 and min(stored.data.shape) <= MOST_COLOURS and "?" in (stored.axes or "?")
