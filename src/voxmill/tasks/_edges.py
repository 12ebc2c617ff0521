"""The decoders of the affinities task."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from voxmill.settings import Auto, CandidateGrid, NonNegativeInt, OneOrMore, PositiveFloat, Share, config_error
from voxmill.targets.cleaning import connected_pieces
from voxmill.tasks._images import Candidate, Fragments, Joining
from voxmill.volumes.geometry import Geometry

Offsets = list[tuple[int, ...]]
OWN_SETTINGS = {"mutex": ("short_bias", "long_bias"), "agglomeration": ("prominence", "merge")}
# In the finest voxels, on each side of a block.
CONTEXT = 12
# The mean affinity above which the mutex watershed's segments are joined across blocks.
ACROSS_FACES = 0.4
# Fragments of fewer voxels go to a neighbour within their block.
CRUMB = 25


class AffinityDecoder(CandidateGrid):
    """Validation data choose among all combinations of the candidates. Plain text in its place is its `kind`."""

    kind: Literal["agglomeration", "mutex"] = "agglomeration"
    """Fragments that are merged by their mean affinity, or the mutex watershed. A bias implies the second."""
    short_bias: OneOrMore[Share] = [0.4, 0.5]
    """Edges between touching voxels attract above this affinity and repel below it."""
    long_bias: OneOrMore[Share] = [0.5, 0.55, 0.6, 0.7]
    """The same for all longer edges."""
    prominence: OneOrMore[PositiveFloat] = [0.001, 0.0003]
    """A peak of the mean short affinity seeds a fragment if it rises this far above the pass to a higher one."""
    merge: OneOrMore[Share] = [0.3, 0.4, 0.2, 0.5, 0.1, 0.6, 0.7]
    """Fragments are merged while the mean affinity between them is above this."""
    min_size: Auto[OneOrMore[NonNegativeInt]] = None
    """Segments of fewer voxels go to their neighbours: by default 25 or 100, and on a background by the labels."""
    background: Auto[bool] = None
    """Objects lie on a real background, as nuclei do, and are scored one by one."""
    threshold: OneOrMore[Share] = [0.2, 0.35, 0.5, 0.65]
    """Voxels whose short edges are weaker than this, on average, become that background."""

    shorthand = "kind"

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        has_bias = isinstance(given, dict) and any(given.get(name) is not None for name in OWN_SETTINGS["mutex"])
        return given | {"kind": given.get("kind") or "mutex"} if has_bias else given

    @model_validator(mode="after")
    def _of_its_kind(self) -> Self:
        """One that was stored has all settings, with the defaults of its time."""
        for kind, names in OWN_SETTINGS.items() if len(self.model_fields_set) < len(type(self).model_fields) else ():
            for name in self.keyed().keys() & names if kind != self.kind else ():
                raise config_error(f"this is for `kind: {kind}`. Write that, or remove it.", name)
        return self

    @property
    def sizes(self) -> list[int]:
        return self.min_size or ([5, 15, 40] if self.background else [25, 100])

    def segmentations(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        return (self._by_mutex if self.kind == "mutex" else self._by_agglomeration)(edges, offsets)

    def joining(self, geometry: Geometry) -> Joining:
        context = tuple(math.ceil(CONTEXT * min(geometry.spacing) / size) for size in geometry.spacing)
        if self.kind == "mutex":
            return Joining(context, self.sizes[:1], ACROSS_FACES, absorb=True, ceiling=0.9 * ACROSS_FACES)
        return Joining(context, self.sizes[:1], self.merge[0], absorb=True, voxels_per_mb=1_000_000)

    def fragments(self, edges: np.ndarray, offsets: Offsets) -> Fragments:
        from voxmill.decoding.graph import RegionGraph, merge_by_mean
        from voxmill.decoding.mutex import next_voxel_affinities

        _, fragments = next((self._by_mutex if self.kind == "mutex" else self._basins)(edges, offsets))
        short = next_voxel_affinities(edges, offsets)
        if self.kind == "agglomeration" and short is not None:
            # The graph of the whole must fit in memory, so a block makes the merges that are not in doubt.
            graph, voxels = RegionGraph.within(fragments, short), np.bincount(fragments.ravel().astype(np.intp))
            fragments = merge_by_mean(graph, voxels, (1 + self.merge[0]) / 2, min(self.sizes[0], CRUMB))[fragments]
        return Fragments(fragments[None], short)

    def _by_mutex(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex import absorb_fragments, mutex_watershed

        for short, long in itertools.product(self.short_bias, self.long_bias):
            for own, fragments in self._without_background(
                mutex_watershed(edges, offsets, short, long), edges, offsets
            ):
                for size in self.sizes:
                    candidate = {"short_bias": short, "long_bias": long, **own, "min_size": size}
                    yield candidate, absorb_fragments(fragments, edges, offsets, size)

    def _by_agglomeration(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.graph import RegionGraph, merge_by_mean, numbered
        from voxmill.decoding.mutex import next_voxel_affinities

        short = next_voxel_affinities(edges, offsets)
        assert short is not None
        for own, fragments in self._basins(edges, offsets):
            graph, voxels = RegionGraph.within(fragments, short), np.bincount(fragments.ravel().astype(np.intp))
            for merge, size in itertools.product(self.merge, self.sizes):
                ids = numbered(merge_by_mean(graph, voxels, merge, size), voxels, size)
                yield own | {"merge": merge, "min_size": size}, ids[fragments]

    def _basins(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex import cohesion, next_voxel_affinities
        from voxmill.decoding.regions import seeded_watershed

        strength, short = cohesion(edges, offsets), next_voxel_affinities(edges, offsets)
        assert short is not None
        # A boundary that is only one edge wide barely dents the strength.
        walls = np.stack([own < np.minimum(strength, np.roll(strength, -1, n)) / 2 for n, own in enumerate(short)])
        for prominence in self.prominence:
            basins = seeded_watershed(np.ones(strength.shape, bool), strength, prominence, walls).astype(np.uint64)
            for own, fragments in self._without_background(basins, edges, offsets):
                yield {"prominence": prominence} | own, fragments

    def _without_background(
        self, fragments: np.ndarray, edges: np.ndarray, offsets: Offsets
    ) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex import cohesion

        if not self.background:
            yield {}, fragments
            return
        strength = cohesion(edges, offsets)
        for threshold in self.threshold:
            yield {"threshold": threshold}, connected_pieces(fragments * (strength >= threshold))
