"""A result and its truth, without what partial labels cannot judge."""

from collections.abc import Mapping

import numpy as np

from voxmill.metrics.pair import Lineages
from voxmill.metrics.scorer import Layers
from voxmill.planning.images.plan import PlannedItem
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box
from voxmill.volumes.ids import ranked


def comparable(
    task: ImageTask, planned: PlannedItem, box: Box, truth: Layers, found: Layers, known: np.ndarray
) -> tuple[Layers, Layers]:
    """Return the truth and the result in that box of an item, as they are to be scored."""
    if not task.finds_objects:
        return truth, found
    if planned.annotated == "objects":
        found = {name: _without_unannotated(found[name], layer, known) for name, layer in truth.items()}
    if task.finds_tracks(planned.geometry):
        return truth, found
    return (
        {name: apart_by_slab(planned, box, layer) for name, layer in truth.items()},
        {name: apart_by_slab(planned, box, layer) for name, layer in found.items()},
    )


def _without_unannotated(found: np.ndarray, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Leave out the objects that touch no annotated one and lie mostly where nothing is known: they may be real."""
    ids = ranked(found)
    voxels, known_voxels, true_voxels = (np.bincount(ids.ravel(), own.ravel()) for own in (ids > 0, known, truth != 0))
    return found * ((true_voxels > 0) | (2 * known_voxels > voxels))[ids]


def apart_by_slab(planned: PlannedItem, box: Box, ids: np.ndarray) -> np.ndarray:
    """Give objects other ids in each run of annotated sections: nobody has said which are the same across a gap."""
    if not planned.slabs:
        return ids
    axis, numbers = planned.slabs
    in_box = numbers[box.start[axis] : box.stop[axis]].reshape(-1, *[1] * (ids.ndim - 1 - axis))
    return (ids.astype(np.uint64) * (numbers.max() + np.uint64(1)) + in_box) * (ids != 0)


def comparable_lineages(planned: PlannedItem, found: Mapping[int, int]) -> Lineages:
    """Return the true and the predicted parents. Without a lineage, a predicted one is neither right nor wrong."""
    return planned.parents, found if planned.lineage else {}
