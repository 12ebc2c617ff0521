"""The sum of a collection's images."""

from pathlib import Path

import numpy as np

from voxmill.stages.images.work import ImageContext
from voxmill.stages.work import write_arrays
from voxmill.volumes.box import halve_to_fit


def sums(context: ImageContext, result: Path) -> None:
    raws = [context.open(item, "raw") for item in context.items]
    total = np.zeros(raws[0].channel_shape + raws[0].shape)
    block = halve_to_fit(
        raws[0].shape, context.run.settings.training.centring_mib * 2**20 * raws[0].box.size // total.nbytes
    )
    for raw in raws:
        for box in raw.box.blocks(block):
            total[box.index] += raw.read(box)
    write_arrays(result, {"total": total, "samples": len(raws)})
