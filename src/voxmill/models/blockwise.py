"""Apply a network to a volume of any size, with a result that does not depend on the blocks."""

from collections.abc import Callable, Iterator

import numpy as np

from voxmill.models.footprint import Footprint
from voxmill.volumes.box import Box, Point, round_up


def predict_blocks(
    forward: Callable[[Box], np.ndarray], whole: Box, block: Point, footprint: Footprint
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each block and its prediction. `forward` predicts from the input in a box.

    Each input holds all the context of its block and starts on the grid of the network's step, so that its
    padding reaches no kept voxel and its pooling falls alike everywhere. A network that does not state both
    only ever gets the shape that it was trained on.
    """
    covered, margin, step = np.array(footprint.covered), np.array(footprint.margin), footprint.step
    halo = _halo(footprint)
    if step is None or footprint.context is None:
        step = block = tuple((covered - 2 * halo).tolist())
    for kept in whole.blocks(round_up(block, step)):
        shape = covered + round_up(kept.shape + 2 * halo - covered, step)
        output = Box.of(shape.tolist()).shift(kept.start - halo)
        yield kept, forward(output.grow(margin.tolist()))[kept.relative_to(output).index]


def _halo(footprint: Footprint) -> np.ndarray:
    """What is thrown away on each side of the output."""
    covered, margin = np.array(footprint.covered), np.array(footprint.margin)
    coarseness = np.ceil(footprint.scale).astype(int)
    # Interpolation reaches one output voxel further.
    blur = coarseness * (coarseness > 1)
    if footprint.context is None:
        reach = np.where(margin > 0, 0, covered // 4) + blur
    else:
        reach = np.maximum(footprint.context - margin, 0) + blur
        if footprint.step is not None:
            return np.array(round_up(reach, footprint.step))
    return np.minimum(round_up(reach, coarseness.tolist()), covered * 3 // 8 // coarseness * coarseness)
