"""Apply a network to a volume of any size, with a result that does not depend on the blocks."""

from collections.abc import Callable, Iterator

import numpy as np

from voxmill.volumes.box import Box, Point, round_up
from voxmill.volumes.volume import Volume


def predict_blocks(
    forward: Callable[[np.ndarray], np.ndarray], raw: Volume, block: Point, context: Point, step: Point
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each block and its prediction.

    Each input holds all the context of its block and starts at a multiple of `step`, so the
    network's padding reaches no kept voxel and its pooling falls on the same grid everywhere.
    """
    halo = round_up(context, step)
    for kept in raw.box.blocks(round_up(block, step)):
        seen = Box.of(round_up(kept.shape, step)).shift(kept.start).grow(halo)
        yield kept, forward(raw.read_with_context(seen))[kept.relative_to(seen).index]
