"""Connected pieces that were numbered block by block, as those of the whole."""

import numpy as np

from voxmill.volumes.box import Box, Point


def seams(pieces: np.ndarray, seen: Box, core: Box, shape: Point) -> np.ndarray:
    """`pieces` fill `seen`, which reaches past the `core` into its neighbours. Returns rows of a place and an id.

    Two blocks both see the first layer of the second, and name the same voxel for each connected part of that.
    """
    from scipy import ndimage

    rows = [np.empty((0, 2), np.int64)]
    for axis in range(len(shape)):
        for place in {core.start[axis], core.stop[axis]} - {0, shape[axis]}:
            layer = Box(*((*own[:axis], place + n, *own[axis + 1 :]) for n, own in enumerate([core.start, core.stop])))
            ids = pieces[layer.relative_to(seen).index]
            parts, firsts = np.unique(ndimage.label(ids != 0)[0], return_index=True)
            voxels = np.unravel_index(firsts[parts != 0], ids.shape)
            places = np.ravel_multi_index(tuple(map(np.add, voxels, layer.start)), shape)
            rows.append(np.stack([places, ids[voxels]], axis=1))
    return np.concatenate(rows)


def sewn(ids: np.ndarray, seams: np.ndarray) -> np.ndarray:
    """
    >>> sewn(np.array([0, 4, 5, 6]), np.array([[70, 6], [70, 4], [80, 5]])).tolist()
    [0, 4, 5, 4]
    """
    from scipy.sparse import coo_array, csgraph

    if not len(seams):
        return ids
    (named, ranks), places = np.unique(seams[:, 1], return_inverse=True), np.unique(seams[:, 0], return_inverse=True)[1]
    at = coo_array((np.ones(len(seams)), (ranks, places)))
    objects = csgraph.connected_components(at @ at.T, directed=False)[1]
    first = named[np.unique(objects, return_index=True)[1]][objects]
    nearest = np.searchsorted(named, ids).clip(max=len(named) - 1)
    return np.where(named[nearest] == ids, first[nearest], ids)
