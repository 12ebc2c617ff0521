"""Random, augmented patches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from voxmill.sampling.anchors import Anchors
from voxmill.sampling.augment import Augmentation
from voxmill.sampling.batch import Batch
from voxmill.sampling.patches import Example, Patches, Sample
from voxmill.volumes.box import Box, Point


@dataclass(frozen=True)
class RandomPatches:
    """`source[iteration]` is the samples at `positions` of that iteration's batch."""

    patches: Patches
    anchors: Anchors
    augmentation: Augmentation
    positions: range
    seed: int
    confined: Callable[[], AbstractContextManager] = nullcontext
    """Entered for each batch."""

    def __getitem__(self, iteration: int) -> Batch:
        generators = (np.random.default_rng([self.seed, iteration, n]) for n in self.positions)
        with self.confined():
            return self.patches.stack([self._draw(rng) for rng in generators])

    def _draw(self, rng: np.random.Generator) -> Sample:
        patches, augmentation = self.patches, self.augmentation
        number, anchor = self.anchors.draw(lambda number: patches.examples[number].item, rng)
        example, turn = patches.examples[number], augmentation.draw_turn(len(patches.shape), rng)
        stride = augmentation.draw_stride(rng)
        box = _around(anchor, turn.source_shape(patches.shape), stride, example, rng)

        if augmentation.warping and (warp := augmentation.warping.draw(turn, patches.extent.shape[0], rng, stride)):
            in_patch = turn.place(np.subtract(anchor, box.start).tolist(), box.shape)
            coordinates = warp.coordinates(patches.extent.shift([-n for n in in_patch]), rng)
            arrays = patches.cut_warped(example, coordinates, anchor)
            place = example.place(box.grow(turn.source_shape(patches.margin)))
        else:
            arrays, place = patches.cut(example, box, turn)
        return arrays | {"raw": augmentation.intensity.change(arrays["raw"], rng)}, place


def _around(anchor: Point, shape: Point, stride: int, example: Example, rng: np.random.Generator) -> Box:
    """Any box that holds the anchor and lies within the item, as far as it can.

    It does so too once its first axis is stretched about the anchor by `stride`.
    """
    strides = [stride] + [1] * (len(shape) - 1)
    start = []
    for voxel, side, step, labelled, corner, whole in zip(
        anchor, shape, strides, example.item.labels.shape, example.corner, example.raw.shape
    ):
        # Where raw goes on around the labels, patches reach into it, so that the outer labels have context too.
        before, after = (min(room // step, side // 4) for room in (corner, whole - labelled - corner))
        place, length = voxel // step, len(range(voxel % step, labelled, step))
        first, last = min(length - side, -before), max(length - side + after, 0)
        start.append(voxel - place + int(rng.integers(max(first, place - side + 1), min(last, place), endpoint=True)))
    return Box.of(shape).shift(start)
