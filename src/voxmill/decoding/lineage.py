"""The pieces of a video, to tracks that may divide."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree, distance_matrix

from voxmill.decoding.pieces import Frame

# A piece that is less than this share of its cluster's largest is a crumb of that, and no daughter.
CRUMB = 0.25


@dataclass(eq=False)
class Sighting:
    """One object in one frame."""

    chain: int
    rows: np.ndarray
    centre: np.ndarray
    size: float
    track: int = 0
    is_followed: bool = False


def follow(
    frames: Sequence[Frame], min_size: int, lasting: int, distance: float, gap: int = 0, divisions: bool = True
) -> tuple[list[np.ndarray], dict[int, int]]:
    """For each frame the track of each piece, from 1 or else 0, and the parent of each track that has one.

    A track follows its chain, also past frames that lack it. Where none leads to an object, the nearest within
    `distance` does: one of the last frame, or one that was lost in the `gap` frames before.
    """
    tracks, parents, numbers = [], dict[int, int](), itertools.count(1)
    last_of_chain: dict[int, list[Sighting]] = {}
    recent: deque[list[Sighting]] = deque(maxlen=gap + 1)
    for frame, current in zip(frames, _sightings(frames, min_size, lasting)):
        successors = _along_chains(last_of_chain, current)
        reached = {later for (later,) in successors.values()}
        loose_ends = [one for seen in recent for one in seen if not one.is_followed]
        for earlier, new in _nearest(loose_ends, [one for one in current if one not in reached], distance).items():
            pair = [*successors.get(earlier, []), *new][:2]
            divides = divisions and len(pair) == 2 and (earlier not in successors or _lies_between(earlier, *pair))
            successors[earlier] = pair if divides else pair[:1]

        for earlier, later in successors.items():
            earlier.is_followed = True
            for one in later:
                one.track = earlier.track if len(later) == 1 else next(numbers)
                parents |= {one.track: earlier.track} if len(later) > 1 else {}
        tracks.append(np.zeros(len(frame.sizes), np.int64))
        for one in current:
            one.track = tracks[-1][one.rows] = one.track or next(numbers)
        last_of_chain |= {chain: list(own) for chain, own in itertools.groupby(current, attrgetter("chain"))}
        recent.append(current)
    return tracks, parents


def _sightings(frames: Sequence[Frame], min_size: int, lasting: int) -> Iterator[list[Sighting]]:
    """A chain is one object in a frame, unless it is in pieces for `lasting` frames in a row. With 0 it always is."""
    in_pieces = [{chain for chain, _, large in _by_chain(frame, min_size) if len(large) > 1} for frame in frames]
    for number, frame in enumerate(frames):
        starts = range(max(number - lasting + 1, 0), min(number, len(frames) - lasting) + 1)
        apart = set().union(*(set.intersection(*in_pieces[start : start + lasting]) for start in starts))
        sightings = []
        for chain, rows, large in _by_chain(frame, min_size):
            parts = [rows]
            if chain in apart:
                nearest = distance_matrix(frame.centres[rows], frame.centres[large]).argmin(axis=1)
                parts = [rows[nearest == part] for part in np.unique(nearest)]
            for own in parts:
                size = frame.sizes[own].sum()
                sightings.append(Sighting(chain, own, frame.sizes[own] @ frame.centres[own] / size, size))
        yield sightings


def _by_chain(frame: Frame, min_size: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each that is large enough, with its rows, and those of them that are no crumbs."""
    order = np.argsort(frame.chains, kind="stable")
    chains, firsts = np.unique(frame.chains[order], return_index=True)
    for chain, rows in zip(chains.tolist(), np.split(order, firsts[1:])):
        if (sizes := frame.sizes[rows]).sum() >= min_size:
            yield chain, rows, rows[sizes >= max(min_size, CRUMB * sizes.max())]


def _along_chains(last: dict[int, list[Sighting]], current: list[Sighting]) -> dict[Sighting, list[Sighting]]:
    successors: dict[Sighting, list[Sighting]] = {}
    for chain, group in itertools.groupby(current, attrgetter("chain")):
        if earlier := [one for one in last.get(chain, ()) if not one.is_followed]:
            later = list(group)
            distances = [[np.hypot(*one.centre - other.centre) for other in later] for one in earlier]
            successors |= {earlier[row]: [later[column]] for row, column in zip(*linear_sum_assignment(distances))}
    return successors


def _nearest(previous: list[Sighting], new: list[Sighting], distance: float) -> dict[Sighting, list[Sighting]]:
    """The new ones by the previous that is nearest to them, nearest first."""
    grouped = defaultdict(list)
    if previous and new:
        distances, nearest = KDTree([one.centre for one in previous]).query([one.centre for one in new])
        for number in np.argsort(distances, kind="stable"):
            if distances[number] < distance:
                grouped[previous[nearest[number]]].append(new[number])
    return grouped


def _lies_between(parent: Sighting, following: Sighting, new: Sighting) -> bool:
    """Whether the two together are nearer to where it was than the one that its chain leads to. Else the new one
    has come from elsewhere.
    """
    both = np.average([following.centre, new.centre], 0, [following.size, new.size])
    return bool(np.hypot(*both - parent.centre) < np.hypot(*following.centre - parent.centre))
