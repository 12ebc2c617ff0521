"""Putting the results of an input's items together, so that they lie on that input.

The results of slices are stacked, and their objects are numbered as one or joined across sections. A result on the
network's grid may be resampled to the input's on the way.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from voxmill.images.plan import InputImage
from voxmill.images.results import Draft, Objects, measure
from voxmill.io import store
from voxmill.pipeline.blockwise import Phases
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box, Point
from voxmill.volumes.ids import Overlaps
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.section_joining import Renumbering, SectionNumbering
from voxmill.volumes.volume import Volume

Numbers = Mapping[Point, Sequence[Renumbering]]
"""The renumbering of each channel of each slice, by the slice's index."""


@dataclass(frozen=True, eq=False)
class Stack:
    """The prediction or the segmentation of an input, which is made of those of its items."""

    image: InputImage
    draft: Draft
    parts: Mapping[Point, Path]
    """Each item's result, by its index in the stack. Where there is none, the stack holds 0."""
    resampling: Resampling
    """From the grid of those to the draft's."""

    def write(self, box: Box, numbers: Numbers) -> np.ndarray:
        """Write one block of the draft, and return its values."""
        first = next(iter(self.parts.values()))
        example = store.open_image(first)
        count = len(self.image.outer.shape)
        inner = Box(box.start[count:], box.stop[count:])
        values = np.zeros(example.channel_shape + box.shape, np.uint64 if numbers else example.data.dtype)
        indices = itertools.product(*map(range, box.start[:count], box.stop[:count]))
        for position, index in zip(np.ndindex(box.shape[:count]), indices):
            if index not in self.parts:
                continue
            volume = store.open_image(self.parts[index])
            part = self.resampling.read(volume.read, volume.shape, inner, smooth=values.dtype.kind == "f")
            if numbers:
                channels = part.reshape(-1, *inner.shape)
                part = np.reshape([own.apply(ids) for own, ids in zip(numbers[index], channels)], part.shape)
            values[..., *position, *Box.of(inner.shape).index[1:]] = part
        self.draft.write(box, values, lambda path: _describe_like(path, first))
        return values


def write_predictions(stack: Stack) -> None:
    """Write a stack of predictions."""
    for box in stack.draft.blocks:
        stack.write(box, numbers={})


def write_segmentations(
    phases: Phases, task: ImageTask, stacks: Sequence[Stack], least_iou: float | None
) -> dict[str, list[Objects]]:
    """Write stacks of segmentations, and return the objects in each of their blocks, by the inputs' names.

    With `least_iou`, objects of neighbouring sections that overlap so much become one.
    """

    def number(stack: Stack) -> Numbers:
        return _number_objects(stack, least_iou) if stack.image.is_sliced and task.finds_objects else {}

    numbers_of = lru_cache(1)(phases.each("number", stacks, number).__getitem__)
    blocks = [(place, box) for place, stack in enumerate(stacks) for box in stack.draft.blocks]

    def write(block: tuple[int, Box]) -> Objects:
        place, box = block
        stack = stacks[place]
        return measure(task, stack.write(box, numbers_of(place)), box, stack.image.items[0].geometry)

    measured: dict[str, list[Objects]] = {stack.image.name: [] for stack in stacks}
    for (place, _), objects in zip(blocks, phases.each("stack", blocks, write)):
        measured[stacks[place].image.name].append(objects)
    return measured


def _number_objects(stack: Stack, least_iou: float | None) -> Numbers:
    """Give the objects of all slices ids of their own, but for those that continue one in the section before."""
    joins = least_iou is not None and stack.draft.geometry.axes[len(stack.image.outer.shape) - 1] == "z"
    numberings: dict[int, SectionNumbering] = {}
    numbers = {}
    for index, path in sorted(stack.parts.items()):
        path_before = stack.parts.get((*index[:-1], index[-1] - 1)) if joins else None
        overlaps = _overlaps(store.open_image(path_before) if path_before else None, store.open_image(path))
        numbers[index] = [
            numberings.setdefault(channel, SectionNumbering(least_iou or 0)).add(of_channel)
            for channel, of_channel in enumerate(overlaps)
        ]
    return numbers


def _overlaps(before: Volume | None, volume: Volume) -> list[Overlaps]:
    """Return for each channel how the ids of a slice overlap those of the one before, or zeros."""
    by_block = []
    for box in store.blocks(volume):
        ids = volume.read(box).reshape(-1, box.size)
        ids_before = before.read(box).reshape(ids.shape) if before else np.zeros_like(ids)
        by_block.append(list(map(Overlaps.of, ids_before, ids)))
    columns = ([(part.truth, part.found, part.voxels) for part in parts] for parts in zip(*by_block))
    return [Overlaps.of(*map(np.concatenate, zip(*of_channel))) for of_channel in columns]


def _describe_like(path: Path, part: Path) -> None:
    """Give a new image the names and facts of one of its parts, and empty coarser scales."""
    store.set_names(path, **store.read_names(part))
    store.set_facts(path, **{name: fact for name, fact in store.read_facts(part).items() if name != "geometry"})
    store.create_scales(path)
