"""The `affinities` task: instance segmentation by affinities, with local shape descriptors as an auxiliary target.

An *edge* joins a voxel to the voxel at an offset from it, and its affinity says whether both are of one object. The
decoder makes objects of the predicted affinities by agglomeration or by the mutex watershed.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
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
    parse_switch,
)
from voxmill.targets import lsds as descriptors
from voxmill.targets.affinity_graph import affinities, known_edges, reach
from voxmill.targets.labels import REAL_BACKGROUND, LabelStatistics, connected_pieces, interior
from voxmill.targets.weights import Balance, Weights, balanced, class_counts
from voxmill.tasks._base import (
    HIGHEST_THRESHOLD,
    PROBABILITY_STEP,
    Candidate,
    Fragments,
    ImageTask,
    Joining,
    Labelled,
    Prediction,
    Segmentation,
)
from voxmill.volumes.box import Box, Point, edge_ends
from voxmill.volumes.flip_transpose import AxisGroups, FlipTranspose
from voxmill.volumes.geometry import Geometry, fine_axes

if TYPE_CHECKING:
    from torch import Tensor, nn

Offsets = list[tuple[int, ...]]
# The settings that only one kind of decoder takes.
OWN_SETTINGS = {"mutex": ("short_bias", "long_bias"), "agglomeration": ("prominence", "merge")}
# The context that is decoded on each side of a block, in the finest voxels.
CONTEXT = 12
# The mean affinity above which the mutex watershed's segments are joined across blocks.
ACROSS_FACES = 0.4
# Fragments of fewer voxels go to a neighbour within their block.
CRUMB = 25
# The ranges that the long offsets and the descriptors' sigma are derived in, in the finest voxels.
LONG_OFFSETS = (3, 16)
SIGMAS = (2, 32)
LONGEST_REACH = 256
EDGES_AT_ONCE = 6 * 2**22
# Even, so that 0.5 is stored exactly and a flip's `1 − value` commutes with the rounding.
LSD_LEVELS = 254


class AffinityDecoder(CandidateGrid):
    """The decoder's candidates, among whose combinations validation data choose. Plain text gives its `kind`."""

    kind: Literal["agglomeration", "mutex"] = "agglomeration"
    """The decoder: fragments merged by their mean affinity, or the mutex watershed, which giving a bias implies."""
    short_bias: OneOrMore[Share] = [0.4, 0.5]
    """The affinity above which an edge between touching voxels attracts in the mutex watershed. Below, it repels."""
    long_bias: OneOrMore[Share] = [0.5, 0.55, 0.6, 0.7]
    """The affinity above which any longer edge attracts in the mutex watershed. Below, it repels."""
    prominence: OneOrMore[PositiveFloat] = [0.001, 0.0003]
    """How far a peak of the mean short affinity must rise above the pass to a higher peak to seed a fragment."""
    merge: OneOrMore[Share] = [0.3, 0.4, 0.2, 0.5, 0.1, 0.6, 0.7]
    """The mean affinity between two fragments above which agglomeration merges them."""
    min_size: Auto[OneOrMore[NonNegativeInt]] = None
    """The size in voxels below which a segment joins a neighbour: 25 or 100, or on a background from the labels."""
    background: Auto[bool] = None
    """Whether objects lie on a real background, as nuclei do, and are scored one by one."""
    threshold: OneOrMore[Share] = [0.2, 0.35, 0.5, 0.65]
    """The mean affinity of a voxel's short edges below which it becomes background, if there is a background."""

    shorthand = "kind"

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        """Choose the mutex watershed if a bias is given without a kind."""
        has_bias = isinstance(given, dict) and any(given.get(name) is not None for name in OWN_SETTINGS["mutex"])
        return given | {"kind": given.get("kind") or "mutex"} if has_bias else given

    @model_validator(mode="after")
    def _of_its_kind(self) -> Self:
        """Refuse the settings of the other kind of decoder."""
        # A decoder that was stored has all settings, with the defaults of its time.
        if len(self.model_fields_set) >= len(type(self).model_fields):
            return self
        for kind, names in OWN_SETTINGS.items():
            misplaced = self.keyed().keys() & names
            if kind != self.kind and misplaced:
                raise config_error(f"this is for `kind: {kind}`. Write that, or remove it.", next(iter(misplaced)))
        return self

    @property
    def sizes(self) -> list[int]:
        """The candidates for `min_size`, as given or by default."""
        return self.min_size or ([5, 15, 40] if self.background else [25, 100])

    def segmentations(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        """Yield each candidate with the ids that it gives, from affinities of shape `(offsets, ...)`."""
        return (self._by_mutex if self.kind == "mutex" else self._by_agglomeration)(edges, offsets)

    def joining(self, geometry: Geometry) -> Joining:
        """Return how the fragments of blocks are joined, by the first candidate."""
        context = tuple(math.ceil(CONTEXT * min(geometry.spacing) / size) for size in geometry.spacing)
        if self.kind == "mutex":
            return Joining(context, self.sizes[:1], ACROSS_FACES, absorb=True, ceiling=0.9 * ACROSS_FACES)
        return Joining(
            context, self.sizes[:1], self.merge[0], absorb=True, voxels_per_mb=1_000_000, takes_any_threshold=True
        )

    def fragments(self, edges: np.ndarray, offsets: Offsets, apart_up_to: float = 0) -> Fragments:
        """Return the fragments of one block by the first candidate, with the affinities between touching voxels.

        Agglomeration leaves those apart whose mean affinity is at most `apart_up_to`, unless they are tiny.
        """
        from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean
        from voxmill.decoding.mutex_watershed import next_voxel_affinities

        _, fragments = next((self._by_mutex if self.kind == "mutex" else self._basins)(edges, offsets))
        short = next_voxel_affinities(edges, offsets)
        if self.kind == "agglomeration" and short is not None:
            # The graph of the whole should be small, so a block makes the merges that are not in doubt.
            graph = RegionGraph.within(fragments, short)
            voxels = np.bincount(fragments.ravel().astype(np.intp))
            certain = max((1 + self.merge[0]) / 2, apart_up_to)
            fragments = merge_by_mean(graph, voxels, certain, min(self.sizes[0], CRUMB))[fragments]
        return Fragments(fragments[None], short)

    def _by_mutex(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.mutex_watershed import absorb_fragments, mutex_watershed

        for short, long in itertools.product(self.short_bias, self.long_bias):
            segments = mutex_watershed(edges, offsets, short, long)
            for settings, fragments in self._without_background(segments, edges, offsets):
                for size in self.sizes:
                    candidate = {"short_bias": short, "long_bias": long, **settings, "min_size": size}
                    yield candidate, absorb_fragments(fragments, edges, offsets, size)

    def _by_agglomeration(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean, numbered
        from voxmill.decoding.mutex_watershed import next_voxel_affinities

        short = next_voxel_affinities(edges, offsets)
        assert short is not None
        for settings, fragments in self._basins(edges, offsets):
            graph = RegionGraph.within(fragments, short)
            voxels = np.bincount(fragments.ravel().astype(np.intp))
            for merge, size in itertools.product(self.merge, self.sizes):
                ids = numbered(merge_by_mean(graph, voxels, merge, size), voxels, size)
                yield settings | {"merge": merge, "min_size": size}, ids[fragments]

    def _basins(self, edges: np.ndarray, offsets: Offsets) -> Iterator[tuple[Candidate, np.ndarray]]:
        """Yield the fragments of a seeded watershed, for each prominence and each threshold of the background."""
        from voxmill.decoding.mutex_watershed import cohesion, next_voxel_affinities
        from voxmill.decoding.regions import seeded_watershed

        strength = cohesion(edges, offsets)
        short = next_voxel_affinities(edges, offsets)
        assert short is not None
        # A boundary that is only one edge wide barely dents the strength.
        walls = np.stack(
            [affinity < np.minimum(strength, np.roll(strength, -1, axis)) / 2 for axis, affinity in enumerate(short)]
        )
        for prominence in self.prominence:
            basins = seeded_watershed(np.ones(strength.shape, bool), strength, prominence, walls).astype(np.uint64)
            for settings, fragments in self._without_background(basins, edges, offsets):
                yield {"prominence": prominence} | settings, fragments

    def _without_background(
        self, fragments: np.ndarray, edges: np.ndarray, offsets: Offsets
    ) -> Iterator[tuple[Candidate, np.ndarray]]:
        """Yield the fragments with the background set to 0 by each threshold, or unchanged if there is none."""
        from voxmill.decoding.mutex_watershed import cohesion

        if not self.background:
            yield {}, fragments
            return
        strength = cohesion(edges, offsets)
        for threshold in self.threshold:
            yield {"threshold": threshold}, connected_pieces(fragments * (strength >= threshold))


class Descriptors(BaseConfig):
    """The settings of the local shape descriptors (LSDs). `true` in their place takes the defaults."""

    sigma: Auto[PositiveFloat] = None
    """The standard deviation of the descriptors' Gaussian window, in world units."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """The factor on the descriptors' term of the loss."""
    per_section: bool = False
    """Whether to describe each section in 2D, which suits thick sections."""


class Affinities(ImageTask):
    """A task that finds objects by learning whether pairs of nearby voxels are of the same object."""

    offsets: Auto[Annotated[list[list[Int]], Field(min_length=1, max_length=64)]] = None
    """The offsets of the edges to predict, in voxels along z, y, x."""
    lsds: Switch[Descriptors] = None
    """Whether to also learn local shape descriptors, or their settings."""
    shrink: Annotated[NonNegativeInt, Field(le=32)] = 0
    """The voxels by which objects are shrunk first; within sections only, where those are thick."""
    background_is_object: bool = False
    """Whether to treat label 0 as one more object."""
    balance: Balance = "dataset"
    """Where the shares of affinities of 0 and 1 are counted, for loss weights that even them out."""
    decoder: Annotated[AffinityDecoder, Unkeyed] = AffinityDecoder()

    version = 1

    def ranking(self, geometry: Geometry) -> str:
        """Rank objects on a background by `ap50`, and a dense segmentation by `voi`."""
        return "ap50" if self.decoder.background else "voi"

    @property
    def edges(self) -> list[tuple[int, ...]]:
        """The offsets as tuples, once they are given or derived."""
        assert self.offsets, "derive() comes first"
        return [tuple(offset) for offset in self.offsets]

    def check(self, geometry: Geometry) -> None:
        """Raise a `UserError` if the offsets or the descriptors' window do not fit the data or the decoder."""
        for number, offset in enumerate(self.offsets or []):
            if len(offset) != geometry.ndim:
                axes = ", ".join(geometry.axes)
                raise UserError(f"{offset} does not fit the data. Give one length each for {axes}.", key="task.offsets")
            if not any(offset) or offset in (self.offsets or [])[:number]:
                cause = "occurs twice" if any(offset) else "joins a voxel to itself"
                raise UserError(f"{offset} {cause}. Remove it.", key="task.offsets")
            if max(map(abs, offset)) > LONGEST_REACH:
                raise UserError(f"{offset} is too long. Give at most {LONGEST_REACH} voxels.", key="task.offsets")
        if self.offsets and self.decoder.kind == "agglomeration":
            for unit in np.eye(geometry.ndim, dtype=int):
                if not {tuple(unit), tuple(-unit)} & set(self.edges):
                    raise UserError(
                        f"agglomeration needs the next voxel along each axis. Add {unit.tolist()}, "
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
        """Derive the offsets, the descriptors' sigma, whether there is a background, and the least sizes on one."""
        width, width_reason = self.narrowest(geometry, labels)
        voxel = min(geometry.spacing)
        short = np.eye(geometry.ndim, dtype=int)
        long = int(np.clip(round(width / voxel / 4), *LONG_OFFSETS))
        offsets = [*short.tolist(), *(long * short[list(fine_axes(geometry.spacing))]).tolist()]
        reason = f"the next voxel along each axis, and a quarter of the width along the fine ones: {width_reason}"
        sigma = Derived(fitted_length(width / 2, voxel, *SIGMAS), f"half the width: {width_reason}")
        counted = LabelStatistics.merge(dataset.label_statistics for dataset in labels if dataset.split == "train")
        share = counted.open_background / max(counted.voxels, 1)
        has_background = share >= REAL_BACKGROUND and not self.background_is_object
        on_background = has_background if self.decoder.background is None else self.decoder.background
        return {
            "offsets": Derived(offsets, reason),
            **({"lsds.sigma": sigma} if self.lsds else {}),
            "decoder.background": Derived(
                has_background, f"{share:.0%} of the training voxels are 0 and far from any object"
            ),
            **({"decoder.min_size": self.least_sizes(labels)} if on_background else {}),
        }

    @property
    def needs_background(self) -> bool:
        """Whether the objects lie on a real background."""
        return bool(self.decoder.background)

    def learns_from_single_sections(self, is_swapped: bool) -> bool:
        """Return whether the sections' axis is transposed with another, without which its edges are never known."""
        return is_swapped

    def target_settings(self) -> dict[str, Any]:
        """Return the settings that the stored targets depend on, which are all but those of the loss."""
        settings = self.keyed()
        settings.pop("balance", None)
        settings.get("lsds", {}).pop("weight", None)
        return settings

    def channel_names(self, geometry: Geometry) -> list[str]:
        """Return the names of the affinities, followed by those of any descriptors."""
        names = [f"affinity {offset}" for offset in self.edges]
        return names + (descriptors.descriptor_names(geometry.axes[-self._lsd_ndim(geometry) :]) if self.lsds else [])

    def context(self, geometry: Geometry) -> Point:
        """Return how far the edges, after shrinking, and the descriptors' window reach along each axis."""
        window = self._window(geometry) if self.lsds else [0] * geometry.ndim
        return tuple(max(length + self.shrink, radius) for length, radius in zip(reach(self.edges), window))

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """Return the affinities of one block, where they are known, and any descriptors."""
        values, known = self._compute_edges(item, box, self.edges)
        return {"affinities": values, "known": known} | ({"lsds": self._compute_lsds(item, box)} if self.lsds else {})

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """Count the known affinities of 0 and of 1 for each offset."""
        return class_counts(stored["affinities"], stored["known"])

    def swappable(self, geometry: Geometry) -> AxisGroups:
        """Return the groups of axes that may be transposed. Descriptors per section keep the first axis in place."""
        groups = super().swappable(geometry)
        if self.lsds and self._lsd_ndim(geometry) < geometry.ndim:
            return [[0], *([axis for axis in group if axis != 0] for group in groups)]
        return groups

    def patch(self, item: Item, box: Box, flip_transpose: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        """Return the affinities and any descriptors of one augmented patch, and where they are known."""
        values, known = self._augmented_edges(item, box, flip_transpose)
        edges = len(self.edges)
        if not self.lsds:
            return values, known
        leading_axes = item.geometry.ndim - self._lsd_ndim(item.geometry)
        within = FlipTranspose(
            tuple(axis - leading_axes for axis in flip_transpose.order[leading_axes:]),
            flip_transpose.mirrored[leading_axes:],
        )
        lsds = flip_transpose.copy(item.targets["lsds"].peek(box))
        mask = flip_transpose.copy(item.mask.peek(box))
        target = np.empty((edges + len(lsds), *mask.shape), np.uint8)
        target[:edges] = values
        descriptors.turn_channels(lsds, within, LSD_LEVELS, out=target[edges:])
        return target, np.concatenate([known, np.broadcast_to(mask.view(np.uint8), lsds.shape)])

    def target_levels(self, geometry: Geometry) -> list[int]:
        """Return 1 for the affinities, and the number of levels that any descriptors are stored with."""
        edges = len(self.edges)
        return [1] * edges + [LSD_LEVELS] * (len(self.target_names(geometry)) - edges)

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> Weights:
        """Return the loss weights, which even out affinities of 0 and 1 as `balance` asks."""
        return balanced(target, known, self._exchanged(geometry) @ counts, self.balance)

    def loss(self, geometry: Geometry) -> "nn.Module":
        """Return the loss on the affinities and any descriptors."""
        from voxmill.losses import AffinityLoss

        return AffinityLoss(len(self.edges), self.lsds.weight if self.lsds else 0)

    def activate(self, output: "Tensor") -> "Tensor":
        """Apply a sigmoid to all channels."""
        return output.sigmoid()

    def rounding_step(self) -> float:
        """Round affinities and descriptors to 8 bits."""
        return PROBABILITY_STEP

    def mirror_reach(self) -> Point:
        """Return how far the longest edge reaches along each axis."""
        return reach(self.edges)

    def unmirror(self, prediction: "Tensor", mirrored: Sequence[bool]) -> "Tensor":
        """Return the affinities of the edges that a flip keeps or reverses, and NaN for all other channels."""
        result = prediction.new_full(prediction.shape, np.nan)
        for channel, offset in enumerate(self.edges):
            reversed_ = {flip for flip, length in zip(mirrored, offset) if length}
            if reversed_ == {False}:
                result[channel] = prediction[channel]
            elif reversed_ == {True}:
                # In the flipped data, the edge from p + o leads back to p.
                here, there = edge_ends(prediction.shape[1:], offset)
                result[channel][here] = prediction[channel][there]
        return result

    def decoded_at_once(self) -> int:
        """Return the most voxels that are decoded in one piece."""
        return EDGES_AT_ONCE // max(len(self.edges), 4)

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        """Yield each candidate of the decoder, with the segmentation that it makes of the affinities."""
        for candidate, ids in self.decoder.segmentations(prediction.volume.read()[: len(self.edges)], self.edges):
            yield candidate, Segmentation.of(ids, prediction)

    def joining(self, geometry: Geometry) -> Joining:
        """Return how the decoder joins the fragments of blocks."""
        return self.decoder.joining(geometry)

    def fragments(self, prediction: Prediction) -> Fragments:
        """Return the decoder's fragments of one block with its context."""
        return self.decoder.fragments(prediction.volume.read()[: len(self.edges)], self.edges)

    def kept_fragments(self, prediction: Prediction) -> Fragments:
        """Return the decoder's fragments of one block, with only the surest merges made."""
        return self.decoder.fragments(prediction.volume.read()[: len(self.edges)], self.edges, HIGHEST_THRESHOLD)

    def open_settings(self, geometry: Geometry) -> list[str]:
        """Return the names of the decoder's settings that are in use and have several candidates."""
        decoder = self.decoder
        names = [*OWN_SETTINGS[decoder.kind], "threshold"] if decoder.background else OWN_SETTINGS[decoder.kind]
        candidates = decoder.model_dump(include=set(names)) | {"min_size": decoder.sizes}
        return [name for name, values in candidates.items() if len(values) > 1]

    def overridden(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the task's section with those settings of its decoder, and without any that would have no effect."""
        section = super().overridden(settings)
        decoder = section["decoder"]
        if "threshold" in settings and parse_switch(decoder["background"]) is None:
            raise UserError(
                "it is for objects on a background, and this model has none. Give `merge`.", "decoder.threshold"
            )
        unused = {name for kind, names in OWN_SETTINGS.items() if kind != decoder["kind"] for name in names}
        if misplaced := sorted(unused & settings.keys()):
            in_use = " and ".join(OWN_SETTINGS.get(decoder["kind"], ()))
            raise UserError(
                f"the {decoder['kind']} decoder has no such setting, but {in_use}.", f"decoder.{misplaced[0]}"
            )
        if parse_switch(decoder["background"]) is None:
            unused.add("threshold")
        return section | {"decoder": {name: value for name, value in decoder.items() if name not in unused}}

    def with_decoder(self, chosen: Candidate) -> Self:
        """Return a copy of the task whose decoder has only the chosen candidate."""
        fixed = self.decoder.model_dump(include={"kind", "background"})
        return self.model_copy(update={"decoder": AffinityDecoder(**fixed, **chosen)})

    def measures(self, geometry: Geometry) -> list[Measure]:
        """Return the measures of a dense segmentation, after those of objects if there is a background."""
        return [OBJECTS, DENSE] if self.decoder.background else [DENSE]

    def _compute_edges(self, item: Item, box: Box, offsets: Sequence[Sequence[int]]) -> np.ndarray:
        """Compute the affinities and where they are known from the labels, in shape `(2, offsets, *box.shape)`."""
        around = box.grow([length + self.shrink for length in reach(offsets)])
        labels, mask = item.read_labels(around)
        foreground = interior(labels, mask, self.shrink, fine_axes(item.geometry.spacing))
        if not self.background_is_object:
            foreground &= labels != 0
        both = np.stack([affinities(labels, offsets, foreground), known_edges(mask, offsets)])
        return both[box.relative_to(around).index]

    def _augmented_edges(self, item: Item, box: Box, flip_transpose: FlipTranspose) -> np.ndarray:
        """Return what `_compute_edges` gives after a flip and transpose, from the stored channels where possible."""
        edges = self.edges
        around = box.grow(reach(self.edges))
        stored = [item.targets[name].peek(around) for name in ("affinities", "known")]
        pairs = []
        for offset in map(flip_transpose.source_vector, edges):
            reverse = tuple(-length for length in offset)
            if offset in edges:
                pairs.append([array[edges.index(offset)][box.relative_to(around).index] for array in stored])
            elif reverse in edges:
                place = box.shift(offset).relative_to(around)
                pairs.append([array[edges.index(reverse)][place.index] for array in stored])
            else:
                pairs.append(list(self._compute_edges(item, box, [offset])[:, 0]))
        values, known = zip(*pairs)
        shape = [box.shape[axis] for axis in flip_transpose.order]
        result = np.empty((2, len(edges), *shape), np.uint8)
        flip_transpose.copy_binary([*values, *known], out=result.reshape(-1, *shape))
        return result

    def _exchanged(self, geometry: Geometry) -> np.ndarray:
        """Return a matrix of which channels the allowed transposes exchange. Those must share their weights."""
        groups = self.swappable(geometry)
        kinds = [[sorted(abs(offset[axis]) for axis in group) for group in groups] for offset in self.edges]
        return np.array([[kind == other for other in kinds] for kind in kinds], np.int64)

    def _lsd_ndim(self, geometry: Geometry) -> int:
        return 2 if self.lsds and self.lsds.per_section else len(geometry.space)

    def _window(self, geometry: Geometry) -> list[int]:
        """Return the radius of the descriptors' window along each axis, in voxels."""
        assert self.lsds and self.lsds.sigma
        radii = [descriptors.window_radius(self.lsds.sigma / size) for size in geometry.voxel_size]
        leading_axes = geometry.ndim - self._lsd_ndim(geometry)
        return [0] * leading_axes + radii[leading_axes:]

    def _compute_lsds(self, item: Item, box: Box) -> np.ndarray:
        assert self.lsds and self.lsds.sigma
        around = box.grow(self._window(item.geometry)) & item.labels.box
        labels = item.read_labels(around)[0]
        inner = box.relative_to(around)
        sigmas = [self.lsds.sigma / size for size in item.geometry.voxel_size[-self._lsd_ndim(item.geometry) :]]
        values = descriptors.compute_lsds(labels, sigmas, inner)
        values *= LSD_LEVELS
        stored = np.rint(values, out=values).astype(np.uint8)
        # A flip tells the foreground by its mass, which must not round to nothing.
        stored[-1] = np.maximum(stored[-1], labels[inner.index] != 0)
        return stored


TASK = Affinities
