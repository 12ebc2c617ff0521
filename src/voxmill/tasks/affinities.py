"""The decoders of the affinities task."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from voxmill.errors import UserError
from voxmill.metrics.instances import DENSE, OBJECTS
from voxmill.metrics.scorer import Measure
from voxmill.sampling.item import Item
from voxmill.settings import (
    Auto,
    BaseConfig,
    CandidateGrid,
    Derived,
    Int,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    Share,
    Switch,
    Unkeyed,
    config_error,
    fitted_length,
)
from voxmill.targets import lsds as descriptors
from voxmill.targets.affinity_graph import affinities, known_edges, reach
from voxmill.targets.labels import REAL_BACKGROUND, LabelStatistics, connected_pieces, interior
from voxmill.targets.weights import Balance, balanced, class_counts
from voxmill.tasks._base import Candidate, Fragments, ImageTask, Joining, Labelled, Prediction, Segmentation
from voxmill.volumes.box import Box, Point, edge_ends
from voxmill.volumes.flip_transpose import AxisGroups, FlipTranspose
from voxmill.volumes.geometry import Geometry, fine_axes

if TYPE_CHECKING:
    from torch import Tensor, nn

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
        from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean
        from voxmill.decoding.mutex_watershed import next_voxel_affinities

        _, fragments = next((self._by_mutex if self.kind == "mutex" else self._basins)(edges, offsets))
        short = next_voxel_affinities(edges, offsets)
        if self.kind == "agglomeration" and short is not None:
            # The graph of the whole must fit in memory, so a block makes the merges that are not in doubt.
            graph = RegionGraph.within(fragments, short)
            voxels = np.bincount(fragments.ravel().astype(np.intp))
            fragments = merge_by_mean(graph, voxels, (1 + self.merge[0]) / 2, min(self.sizes[0], CRUMB))[fragments]
        return Fragments(fragments[None], short)

    def _by_mutex(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex_watershed import absorb_fragments, mutex_watershed

        for short, long in itertools.product(self.short_bias, self.long_bias):
            for own, fragments in self._without_background(
                mutex_watershed(edges, offsets, short, long), edges, offsets
            ):
                for size in self.sizes:
                    candidate = {"short_bias": short, "long_bias": long, **own, "min_size": size}
                    yield candidate, absorb_fragments(fragments, edges, offsets, size)

    def _by_agglomeration(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean, numbered
        from voxmill.decoding.mutex_watershed import next_voxel_affinities

        short = next_voxel_affinities(edges, offsets)
        assert short is not None
        for own, fragments in self._basins(edges, offsets):
            graph = RegionGraph.within(fragments, short)
            voxels = np.bincount(fragments.ravel().astype(np.intp))
            for merge, size in itertools.product(self.merge, self.sizes):
                ids = numbered(merge_by_mean(graph, voxels, merge, size), voxels, size)
                yield own | {"merge": merge, "min_size": size}, ids[fragments]

    def _basins(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex_watershed import cohesion, next_voxel_affinities
        from voxmill.decoding.regions import seeded_watershed

        strength = cohesion(edges, offsets)
        short = next_voxel_affinities(edges, offsets)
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
        from voxmill.decoding.mutex_watershed import cohesion

        if not self.background:
            yield {}, fragments
            return
        strength = cohesion(edges, offsets)
        for threshold in self.threshold:
            yield {"threshold": threshold}, connected_pieces(fragments * (strength >= threshold))


# Instance segmentation by affinities, with local shape descriptors as an auxiliary target.


# The least and the most that are derived, in the finest voxels.
LONG_OFFSETS = (3, 16)
SIGMAS = (2, 32)
LONGEST_REACH = 256
EDGES_AT_ONCE = 6 * 2**22
# Even, so that 0.5 is stored exactly and a mirror's `1 − value` commutes with the rounding.
LSD_LEVELS = 254


class Descriptors(BaseConfig):
    """`true` in its place takes the defaults."""

    sigma: Auto[PositiveFloat] = None
    """The window's standard deviation, in world units."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """The factor on their term of the loss."""
    per_section: bool = False
    """Describe each section in 2D, for thick sections."""


class Affinities(ImageTask):
    offsets: Auto[Annotated[list[list[Int]], Field(min_length=1, max_length=64)]] = None
    """The edges to predict, in voxels along z, y, x."""
    lsds: Switch[Descriptors] = None
    """Also learn local shape descriptors."""
    shrink: Annotated[NonNegativeInt, Field(le=32)] = 0
    """Shrink objects by this many voxels first; within sections only, where those are thick."""
    background_is_object: bool = False
    """Treat label 0 as one more object."""
    balance: Balance = "dataset"
    """Where the shares of 0 and 1 are counted that the loss weights even out."""
    decoder: Annotated[AffinityDecoder, Unkeyed] = AffinityDecoder()

    version = 1

    def ranking(self, geometry: Geometry) -> str:
        return "ap50" if self.decoder.background else "voi"

    @property
    def edges(self) -> list[tuple[int, ...]]:
        assert self.offsets, "derive() comes first"
        return [tuple(offset) for offset in self.offsets]

    def check(self, geometry: Geometry) -> None:
        for number, offset in enumerate(self.offsets or []):
            if len(offset) != geometry.ndim:
                axes = ", ".join(geometry.axes)
                raise UserError(f"{offset} does not fit the data. Give one length each for {axes}.", key="task.offsets")
            if not any(offset) or offset in (self.offsets or [])[:number]:
                cause = "occurs twice" if any(offset) else "joins a voxel to itself"
                raise UserError(f"{offset} {cause}. Remove it.", key="task.offsets")
            if max(map(abs, offset)) > LONGEST_REACH:
                raise UserError(f"{offset} is too long. Give at most {LONGEST_REACH} voxels.", key="task.offsets")
        for step in np.eye(geometry.ndim, dtype=int) if self.offsets and self.decoder.kind == "agglomeration" else ():
            if not {tuple(step), tuple(-step)} & set(self.edges):
                raise UserError(
                    f"agglomeration needs the next voxel along each axis. Add {step.tolist()}, "
                    "or write `task.decoder: mutex`.",
                    key="task.offsets",
                )
        if self.lsds and self.lsds.sigma and not 1 <= max(self._window(geometry)) <= LONGEST_REACH:
            raise UserError(
                f"{self.lsds.sigma:g} is {self.lsds.sigma / min(geometry.spacing):.3g} "
                f"voxels. It is in world units: about {8 * min(geometry.spacing):g} suits this voxel size.",
                key="task.lsds.sigma",
            )

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        width, wide = self.narrowest(geometry, labels)
        voxel = min(geometry.spacing)
        short = np.eye(geometry.ndim, dtype=int)
        long = int(np.clip(round(width / voxel / 4), *LONG_OFFSETS))
        offsets = [*short.tolist(), *(long * short[list(fine_axes(geometry.spacing))]).tolist()]
        reason = f"the next voxel along each axis, and a quarter of the width along the fine ones: {wide}"
        sigma = Derived(fitted_length(width / 2, voxel, *SIGMAS), f"half the width: {wide}")
        counted = LabelStatistics.merge(own.label_statistics for own in labels if own.split == "train")
        share = counted.open_background / max(counted.voxels, 1)
        real = share >= REAL_BACKGROUND and not self.background_is_object
        on_background = real if self.decoder.background is None else self.decoder.background
        return {
            "offsets": Derived(offsets, reason),
            **({"lsds.sigma": sigma} if self.lsds else {}),
            "decoder.background": Derived(real, f"{share:.0%} of the training voxels are 0 and far from any object"),
            **({"decoder.min_size": self.least_sizes(labels)} if on_background else {}),
        }

    @property
    def needs_background(self) -> bool:
        return bool(self.decoder.background)

    def learns_from_single_sections(self, is_swapped: bool) -> bool:
        return is_swapped

    def target_settings(self) -> dict[str, Any]:
        settings = self.keyed()
        settings.pop("balance", None)
        settings.get("lsds", {}).pop("weight", None)
        return settings

    def channel_names(self, geometry: Geometry) -> list[str]:
        names = [f"affinity {offset}" for offset in self.edges]
        return names + (descriptors.descriptor_names(geometry.axes[-self._lsd_ndim(geometry) :]) if self.lsds else [])

    def context(self, geometry: Geometry) -> Point:
        window = self._window(geometry) if self.lsds else [0] * geometry.ndim
        return tuple(max(length + self.shrink, radius) for length, radius in zip(reach(self.edges), window))

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        values, known = self._compute_edges(item, box, self.edges)
        return {"affinities": values, "known": known} | ({"lsds": self._compute_lsds(item, box)} if self.lsds else {})

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        return class_counts(stored["affinities"], stored["known"])

    def swappable(self, geometry: Geometry) -> AxisGroups:
        groups = super().swappable(geometry)
        if self.lsds and self._lsd_ndim(geometry) < geometry.ndim:
            return [[0], *([axis for axis in group if axis != 0] for group in groups)]
        return groups

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        # Arrays are turned while they have 8 bits, and then lie in order: all that follows is much faster so.
        values, known = self._turned_edges(item, box, turn)
        edges = len(self.edges)
        if not self.lsds:
            return values.astype(np.float32), known
        flat = item.geometry.ndim - self._lsd_ndim(item.geometry)
        within = FlipTranspose(tuple(axis - flat for axis in turn.order[flat:]), turn.mirrored[flat:])
        lsds, mask = (np.ascontiguousarray(turn.apply(v.peek(box))) for v in (item.targets["lsds"], item.mask))
        target = np.empty((edges + len(lsds), *mask.shape), np.float32)
        target[:edges] = values
        descriptors.turn_channels(lsds, within, LSD_LEVELS, out=target[edges:])
        return target, np.concatenate([known, np.broadcast_to(mask.view(np.uint8), lsds.shape)])

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        return balanced(target[:, : len(self.edges)], known, self._exchanged(geometry) @ counts, self.balance)

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import AffinityLoss

        return AffinityLoss(len(self.edges), self.lsds.weight if self.lsds else 0)

    def activate(self, output: "Tensor") -> "Tensor":
        return output.sigmoid()

    def mirror_reach(self) -> Point:
        return reach(self.edges)

    def unmirror(self, prediction: np.ndarray, mirrored: Sequence[bool]) -> np.ndarray:
        result = np.full_like(prediction, np.nan)
        for channel, offset in enumerate(self.edges):
            reversed_ = {flip for flip, length in zip(mirrored, offset) if length}
            if reversed_ == {False}:
                result[channel] = prediction[channel]
            elif reversed_ == {True}:
                # The mirror's edge from p + o leads back to p.
                here, there = edge_ends(prediction.shape[1:], offset)
                result[channel][here] = prediction[channel][there]
        return result

    def decoded_at_once(self) -> int:
        return EDGES_AT_ONCE // max(len(self.edges), 4)

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        for candidate, ids in self.decoder.segmentations(prediction.volume.read()[: len(self.edges)], self.edges):
            yield candidate, Segmentation.of(ids, prediction)

    def joining(self, geometry: Geometry) -> Joining:
        return self.decoder.joining(geometry)

    def fragments(self, prediction: Prediction) -> Fragments:
        return self.decoder.fragments(prediction.volume.read()[: len(self.edges)], self.edges)

    def with_decoder(self, chosen: Candidate) -> Self:
        fixed = self.decoder.model_dump(include={"kind", "background"})
        return self.model_copy(update={"decoder": AffinityDecoder(**fixed, **chosen)})

    def measures(self, geometry: Geometry) -> list[Measure]:
        return [OBJECTS, DENSE] if self.decoder.background else [DENSE]

    def _compute_edges(self, item: Item, box: Box, offsets: Sequence[Sequence[int]]) -> np.ndarray:
        """Affinities and where they are known, stacked, from the labels."""
        around = box.grow([length + self.shrink for length in reach(offsets)])
        labels, mask = item.read_labels(around)
        foreground = interior(labels, mask, self.shrink, fine_axes(item.geometry.spacing))
        if not self.background_is_object:
            foreground &= labels != 0
        both = np.stack([affinities(labels, offsets, foreground), known_edges(mask, offsets)])
        return both[box.relative_to(around).index]

    def _turned_edges(self, item: Item, box: Box, turn: FlipTranspose) -> np.ndarray:
        """What `_compute_edges` gives after the turn, from the stored channels wherever they have an edge."""
        edges = self.edges
        around = box.grow(reach(self.edges))
        stored = [item.targets[name].peek(around) for name in ("affinities", "known")]
        result = np.empty((2, len(edges), *(box.shape[axis] for axis in turn.order)), np.uint8)
        for channel, offset in enumerate(map(turn.source_vector, edges)):
            reverse = tuple(-length for length in offset)
            if offset in edges:
                both = [array[edges.index(offset)][box.relative_to(around).index] for array in stored]
            elif reverse in edges:
                both = [array[edges.index(reverse)][box.shift(offset).relative_to(around).index] for array in stored]
            else:
                both = list(self._compute_edges(item, box, [offset])[:, 0])
            result[0, channel], result[1, channel] = map(turn.apply, both)
        return result

    def _exchanged(self, geometry: Geometry) -> np.ndarray:
        """Which channels the allowed turns exchange with which: they must share their weights."""
        groups = self.swappable(geometry)
        kinds = [[sorted(abs(offset[axis]) for axis in group) for group in groups] for offset in self.edges]
        return np.array([[one == other for other in kinds] for one in kinds], np.int64)

    def _lsd_ndim(self, geometry: Geometry) -> int:
        return 2 if self.lsds and self.lsds.per_section else len(geometry.space)

    def _window(self, geometry: Geometry) -> list[int]:
        assert self.lsds and self.lsds.sigma
        radii = [descriptors.window_radius(self.lsds.sigma / size) for size in geometry.voxel_size]
        flat = geometry.ndim - self._lsd_ndim(geometry)
        return [0] * flat + radii[flat:]

    def _compute_lsds(self, item: Item, box: Box) -> np.ndarray:
        assert self.lsds and self.lsds.sigma
        around = box.grow(self._window(item.geometry)) & item.labels.box
        labels = item.read_labels(around)[0]
        inner = box.relative_to(around)
        sigmas = [self.lsds.sigma / size for size in item.geometry.voxel_size[-self._lsd_ndim(item.geometry) :]]
        stored = np.rint(descriptors.compute_lsds(labels, sigmas, inner) * LSD_LEVELS).astype(np.uint8)
        # Mirrors tell foreground by its mass, which must not round to nothing.
        stored[-1] = np.maximum(stored[-1], labels[inner.index] != 0)
        return stored


TASK = Affinities
