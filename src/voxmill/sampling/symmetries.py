"""Augmentation of events by the symmetries of their detector: rotations and mirrors of hits and directions alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxmill.sampling.hit_lists import HitLayout, HitLists

# This keeps the random numbers apart from those that shuffle the events, which have the same seed.
STREAM = 2


@dataclass(frozen=True)
class Symmetries:
    """The rotations and mirrors that map a detector onto itself, and what they act on.

    A *move* is one combination of them, as an orthogonal matrix. Axes are numbered 0, 1 and 2.
    """

    rotations: Mapping[int, int | None]
    """For each axis of rotation, the number of equal steps in a full turn, or `None` if any angle will do."""
    mirrors: Sequence[int]
    """The axes that may be reversed."""
    centre: np.ndarray
    """The point that all moves leave in place."""
    inputs: Sequence[str]
    """The inputs of hits that are moved."""
    directions: Sequence[slice]
    """The parts of the targets that are directions."""

    def draw(self, seed: int, iteration: int, positions: range) -> np.ndarray:
        """Return a random move for each of those positions in an iteration's batch, as matrices of shape (n, 3, 3)."""
        rng = np.random.default_rng([seed, iteration, STREAM])
        # A position's numbers do not depend on how many positions follow it.
        uniform = rng.random((positions.stop, len(self.rotations) + len(self.mirrors)))[positions.start :]
        for_rotations, for_mirrors = np.split(uniform.T, [len(self.rotations)])
        moves = np.tile(np.eye(3), (len(positions), 1, 1))
        for (axis, steps), numbers in zip(self.rotations.items(), for_rotations):
            share_of_a_turn = np.floor(numbers * steps) / steps if steps else numbers
            moves = _rotations(axis, 2 * np.pi * share_of_a_turn) @ moves
        for axis, numbers in zip(self.mirrors, for_mirrors):
            moves[numbers < 0.5, axis] *= -1
        return moves

    def move_hits(self, hits: HitLists, layout: HitLayout, moves: np.ndarray) -> HitLists:
        """Return the hits with their positions and directions moved, each event's by its own matrix."""
        values = hits.values.copy()
        of_hits = moves[hits.events]
        centre = self.centre[: len(layout.position)]
        values[:, layout.position] = centre + _apply(of_hits, values[:, layout.position] - centre)
        values[:, layout.direction] = _apply(of_hits, values[:, layout.direction])
        return replace(hits, values=values)

    def move_targets(self, targets: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Return the targets with their directions moved."""
        moved = targets.copy()
        for part in self.directions:
            moved[:, part] = _apply(moves, targets[:, part])
        return moved


def _rotations(axis: int, angles: np.ndarray) -> np.ndarray:
    """Return the matrices that rotate about an axis by those angles in radians."""
    first = (axis + 1) % 3
    second = (axis + 2) % 3
    matrices = np.tile(np.eye(3), (len(angles), 1, 1))
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, second, first] = np.sin(angles)
    matrices[:, first, second] = -np.sin(angles)
    return matrices


def _apply(moves: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return each vector moved by its matrix. A vector of two components lies in the plane of x and y."""
    axes = vectors.shape[1]
    return np.einsum("nij,nj->ni", moves[:, :axes, :axes], vectors)
