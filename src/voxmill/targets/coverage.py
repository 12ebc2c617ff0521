"""Where labels lie that cover only some sections or objects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Objects taper towards their ends. A slab of labels is cut off if its last section has this share of its fullest.
ABRUPT = 0.5


class Slab(NamedTuple):
    """Consecutive sections that have labels."""

    start: int
    stop: int


def profiles_of(inside: np.ndarray) -> list[np.ndarray]:
    """Return, for each axis, how many voxels of each plane across it are true."""
    axes = range(inside.ndim)
    return [np.count_nonzero(inside, axis=tuple(other for other in axes if other != axis)) for axis in axes]


def slabs_of(profile: Sequence[int] | np.ndarray) -> list[Slab]:
    """
    >>> slabs_of([0, 3, 4, 0, 0, 1])
    [Slab(start=1, stop=3), Slab(start=5, stop=6)]
    """
    edges = np.flatnonzero(np.diff(np.greater(profile, 0), prepend=False, append=False)).tolist()
    return list(map(Slab, edges[::2], edges[1::2]))


def cut_faces(profile: np.ndarray, known: np.ndarray) -> list[tuple[int, int]]:
    """Return each labelled section at which the labels end abruptly, with the empty section beside it.

    The list is empty if they mostly taper off, as whole objects do. Only sections with `known` voxels count as empty.
    """
    faces, abrupt = 0, []
    for start, stop in slabs_of(profile):
        for last, beyond in ((start, start - 1), (stop - 1, stop)):
            if 0 <= beyond < len(profile) and known[beyond]:
                faces += 1
                if profile[last] >= ABRUPT * profile[start:stop].max():
                    abrupt.append((last, beyond))
    return abrupt if 2 * len(abrupt) >= faces else []


def thickness(profile: np.ndarray) -> float:
    """Return the median number of consecutive sections that have labels."""
    return float(np.median([stop - start for start, stop in slabs_of(profile)]))


def section_axis(profiles: Sequence[np.ndarray]) -> int:
    """Return the axis across which the annotated sections lie: that with the thinnest cut slabs, or else the first."""
    cut = [axis for axis, profile in enumerate(profiles) if cut_faces(profile, np.ones(len(profile)))]
    return min(cut, key=lambda axis: thickness(profiles[axis]), default=0)


def held_back_cut(profile: np.ndarray, share: float) -> int:
    """Return where to cut so that about that share of the labels lies beyond, through as few of them as possible."""
    beyond = 1 - (np.cumsum(profile) - profile) / max(profile.sum(), 1)
    miss = np.abs(beyond - share)
    is_allowed = (beyond > 0) & (beyond < 1)
    if not is_allowed.any():
        return len(profile)
    near = np.flatnonzero(is_allowed & (miss <= max(share / 2, miss[is_allowed].min())))
    # A cut before a plane passes through objects only if the plane before has labels too.
    severed = np.minimum(profile[near], profile[near - 1])
    if severed.min() > ABRUPT * severed.max():
        return int(near[miss[near].argmin()])
    return int(near[np.lexsort((miss[near], severed))[0]])
