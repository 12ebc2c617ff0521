"""Apply a network to a volume of any size, with a result that does not depend on the blocks."""

from collections.abc import Callable, Iterator

import numpy as np

from voxmill.errors import UserError
from voxmill.models.footprint import ReceptiveField
from voxmill.volumes.box import Box, Point, round_up


class TooLarge(Exception):
    """The device has no memory for an input of that size."""


def predict_blocks(
    forward: Callable[[Box], np.ndarray],
    wanted: Box,
    block: Point,
    receptive_field: ReceptiveField,
    on_shrinking: Callable[[Point], None] = lambda block: None,
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each block and its prediction. `forward` predicts from the input in a box, or finds it `TooLarge`.

    Each input holds all the context of its block and starts on the grid of the network's step, so that its
    padding reaches no kept voxel and its pooling falls alike everywhere. A network that does not state both
    only ever gets the shape that it was trained on.
    """
    covered, margin, step = np.array(receptive_field.covered), np.array(receptive_field.margin), receptive_field.step
    halo = _halo(receptive_field)
    if receptive_field.in_clips:
        halo[0], step = 0, step and (receptive_field.covered[0], *step[1:])
    if step is None or receptive_field.context is None:
        step = block = tuple((covered - 2 * halo).tolist())
    block, pending = round_up(block, step), [Box(tuple(a // b * b for a, b in zip(wanted.start, step)), wanted.stop)]
    while pending:
        kept = pending.pop()
        if (np.array(kept.shape) > block).any():
            pending += reversed(list(kept.blocks(block)))
            continue
        shape = covered + round_up(kept.shape + 2 * halo - covered, step)
        output = Box.of(shape.tolist()).shift(kept.start - halo)
        try:
            values = forward(output.grow(margin.tolist()))
        except TooLarge:
            on_shrinking(block := _halved(kept.shape, block, step))
            pending.append(kept)
        else:
            yield kept & wanted, values[(kept & wanted).relative_to(output).index]


def _halved(shape: Point, block: Point, step: Point) -> Point:
    """The block, with half of the longest side of that shape."""
    steps = np.ceil(np.divide(shape, step)).astype(int)
    if steps.max() == 1:
        raise UserError("the device has no memory even for the smallest block. Free it, or predict on the CPU.")
    axis = int(np.argmax(np.where(steps > 1, shape, 0)))
    return tuple(int((steps[n] + 1) // 2 * step[n]) if n == axis else side for n, side in enumerate(block))


def _halo(receptive_field: ReceptiveField) -> np.ndarray:
    """What is thrown away on each side of the output."""
    covered, margin = np.array(receptive_field.covered), np.array(receptive_field.margin)
    coarseness = np.ceil(receptive_field.scale).astype(int)
    # Interpolation reaches one output voxel further.
    blur = coarseness * (coarseness > 1)
    if receptive_field.context is None:
        reach = np.where(margin > 0, 0, covered // 4) + blur
    else:
        reach = np.maximum(receptive_field.context - margin, 0) + blur
        if receptive_field.step is not None:
            return np.array(round_up(reach, receptive_field.step))
    return np.minimum(round_up(reach, coarseness.tolist()), covered * 3 // 8 // coarseness * coarseness)
