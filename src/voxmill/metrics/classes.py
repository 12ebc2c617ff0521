"""Scores of a class: how its voxels overlap the truth's, and how near they lie."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from voxmill.metrics.definition import ERROR, Definition
from voxmill.metrics.scorer import Measure, Pair, safe_ratio
from voxmill.volumes.box import edge_ends

# Where an image is scored in blocks, a distance of more than this many of the finest voxels counts as this.
FURTHEST = 32
DEFINITIONS = {
    "dice": Definition(
        "Dice score", "The voxels that are both labelled and predicted, divided by the mean size of the two regions."
    ),
    "jaccard": Definition(
        "Jaccard index", "The voxels that are both labelled and predicted, divided by those that are either."
    ),
    "voxel_precision": Definition("voxel precision", "The share of the predicted voxels that are labelled."),
    "voxel_recall": Definition("voxel recall", "The share of the labelled voxels that were predicted."),
    "tolerant_precision": Definition(
        "tolerant precision", "The share of the predicted voxels that lie within task.tolerance of a labelled one."
    ),
    "tolerant_recall": Definition(
        "tolerant recall", "The share of the labelled voxels that lie within task.tolerance of a predicted one."
    ),
    "tolerant_f1": Definition("tolerant F1 score", "The harmonic mean of tolerant precision and tolerant recall."),
    "surface_distance": Definition(
        "mean surface distance",
        "How far the predicted and the labelled outlines lie apart on average, in the unit of the voxel size.",
        ERROR,
    ),
    "surface_distance_95": Definition(
        "95% surface distance", "The distance between the outlines that 95% of their voxels stay within.", ERROR
    ),
    "zero_share": Definition("share of zeros", "The share of the voxels whose prediction is near 0 in all channels."),
}


def count_voxels(pair: Pair) -> list[int]:
    """Count the known voxels that are both true and predicted, that are true, and that are predicted."""
    true = (pair.truth != 0) & pair.known
    predicted = (pair.found != 0) & pair.known
    return [int(np.count_nonzero(voxels[pair.core])) for voxels in (true & predicted, true, predicted)]


def _pool_counts(parts: list[list[int]]) -> list[float]:
    both, true, predicted = np.sum(parts, axis=0)
    return [
        safe_ratio(2 * both, true + predicted),
        safe_ratio(both, true + predicted - both),
        safe_ratio(both, predicted),
        safe_ratio(both, true),
    ]


VOXELS = Measure(
    ("dice", "jaccard", "voxel_precision", "voxel_recall"), count_voxels, lambda parts: np.sum(parts, 0), _pool_counts
)


class SurfaceDistance(NamedTuple):
    """How near the predicted and the true voxels of a class lie to each other."""

    counts: list[int]
    """The predicted voxels that are near a true one, all predicted voxels, and then the same two the other way."""
    between_surfaces: list[Counter[float]]
    """How often each distance occurs: from the true surface to the predicted one, and then the other way."""

    @staticmethod
    def merge(parts: Iterable["SurfaceDistance"]) -> "SurfaceDistance":
        """Return the sum of the counts of several blocks or images."""
        total = SurfaceDistance([0] * 4, [Counter(), Counter()])
        for part in parts:
            total.counts[:] = map(operator.add, total.counts, part.counts)
            for summed, added in zip(total.between_surfaces, part.between_surfaces):
                summed.update(added)
        return total


def surface_distance(tolerance: float, by_frame: bool = False, voxel: float = 1) -> Measure:
    """Return the measure of surface distances, and of precision and recall within a tolerance in world units.

    `by_frame` takes the first axis for time, across which there is no distance. Frames are then whole. `voxel` is the
    length of the finest voxel.
    """

    def take(pair: Pair) -> list[SurfaceDistance]:
        if not by_frame:
            return [_measure(pair, tolerance)]
        frames = zip(pair.truth[pair.core], pair.found[pair.core], pair.known[pair.core])
        plane = pair.voxel_size[1:]
        return [_measure(Pair(truth, predicted, known, plane), tolerance) for truth, predicted, known in frames]

    def join(blocks: list[list[SurfaceDistance]]) -> SurfaceDistance:
        """Add up the blocks of an image. Where one side has no surface, there are no distances."""
        images = itertools.chain(*blocks) if by_frame else [SurfaceDistance.merge(itertools.chain(*blocks))]
        return SurfaceDistance.merge(
            image if all(image.between_surfaces) else SurfaceDistance(image.counts, []) for image in images
        )

    names = ("tolerant_precision", "tolerant_recall", "tolerant_f1", "surface_distance", "surface_distance_95")
    return Measure(names, take, join, _pool_nearness, max(FURTHEST * voxel, 1.5 * tolerance))


def _measure(pair: Pair, tolerance: float) -> SurfaceDistance:
    true = (pair.truth != 0) & pair.known
    predicted = (pair.found != 0) & pair.known
    counts = []
    for sources, targets in ((predicted, true), (true, predicted)):
        near = _distances(sources, targets, pair) <= tolerance * (1 + 1e-6)
        counts += [int(np.count_nonzero(near)), len(near)]
    true_surface = _surface(true, pair.known)
    predicted_surface = _surface(predicted, pair.known)
    between = []
    for sources, targets in ((true_surface, predicted_surface), (predicted_surface, true_surface)):
        distances, times = np.unique(_distances(sources, targets, pair), return_counts=True)
        between.append(Counter(dict(zip(distances.tolist(), times.tolist()))))
    return SurfaceDistance(counts, between)


def _pool_nearness(images: list[SurfaceDistance]) -> list[float | None]:
    counts, (there, back) = SurfaceDistance.merge(images)
    precision = safe_ratio(*counts[:2])
    recall = safe_ratio(*counts[2:])
    tolerant = [precision, recall, safe_ratio(2 * precision * recall, precision + recall)]
    if not there:
        return [*tolerant, None, None]
    distances, times = np.transpose(sorted((there + back).items()))
    # As in NumPy's percentile of all distances, this interpolates between the two that the rank falls between.
    rank = 0.95 * (times.sum() - 1)
    low, high = distances[np.searchsorted(times.cumsum(), [np.floor(rank), np.ceil(rank)], side="right")]
    return [*tolerant, float(np.average(distances, weights=times)), float(low + (high - low) * (rank % 1))]


def _distances(voxels: np.ndarray, others: np.ndarray, pair: Pair) -> np.ndarray:
    """Return the distance from each of those voxels in the block to the nearest of the others, up to its reach."""
    from scipy.ndimage import distance_transform_edt

    if not others.any() or not voxels[pair.core].any():
        return np.full(np.count_nonzero(voxels[pair.core]), pair.reach)
    return np.minimum(distance_transform_edt(~others, pair.voxel_size)[pair.core][voxels[pair.core]], pair.reach)


def _surface(inside: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the voxels inside that share a face with a known voxel outside."""
    outside = known & ~inside
    surface = np.zeros_like(inside)
    for offset in np.eye(inside.ndim, dtype=int).tolist():
        here, there = edge_ends(inside.shape, offset)
        surface[here] |= outside[there]
        surface[there] |= outside[here]
    return surface & inside
