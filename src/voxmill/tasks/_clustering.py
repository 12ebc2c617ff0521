"""The decoder of the embedding task: its candidates, for objects and for tracks."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from voxmill.decoding.embeddings import EmbeddingSpace
from voxmill.settings import Auto, CandidateGrid, NonNegativeInt, OneOrMore, Share
from voxmill.tasks._images import Candidate, Prediction, Segmentation

# Shares of `scale`, which is about three radii.
DISTANCES = [0.6, 1.0, 0.0]
SMALLEST_SIDES = [0.1, 0.2, 0.14, 0.05]


class EmbeddingDecoder(CandidateGrid):
    """Each setting is one value or several candidates; validation data choose among all combinations."""

    foreground: OneOrMore[Share] = [0.5, 0.35, 0.65]
    """Voxels whose foreground is above this are clustered."""
    seediness: OneOrMore[Share] = [0.8, 0.9, 0.5, 0.2]
    """No cluster is seeded below this."""
    recentre: OneOrMore[Annotated[NonNegativeInt, Field(le=20)]] = [3]
    """How often a cluster moves to the mean of its voxels before it takes them. STEm-Seg's stays at its seed."""
    leftovers: OneOrMore[Annotated[float, Field(ge=1e-6, le=0.5)]] = [0.3]
    """A voxel that no seed takes joins its nearest cluster, where its `p` is above this."""
    min_size: Auto[OneOrMore[NonNegativeInt]] = None
    """An object has at least this many voxels; in a video, in each frame. The default follows `scale`."""
    lasting: OneOrMore[NonNegativeInt] = [2, 1, 0]
    """A cluster that is in pieces for this many frames in a row is split; with 0, never."""
    distance: Auto[OneOrMore[Annotated[float, Field(ge=0)]]] = None
    """In world units, how far a new track can be from its parent or its earlier part: 0, 0.6 or 1 times `scale`."""
    gap: Annotated[NonNegativeInt, Field(le=100)] = 2
    """That track may have been lost for this many frames. It is one value, since no score rewards it."""
    divisions: bool = True
    """Whether tracks get parents."""

    def of_tracks(self) -> list[str]:
        """The keys of those that were given and are only for a video."""
        return [f"decoder.{name}" for name in self.keyed() if name in ("lasting", "distance", "gap", "divisions")]


def decode_objects(
    prediction: Prediction, space: EmbeddingSpace, decoder: EmbeddingDecoder, scale: float
) -> Iterator[tuple[Candidate, Segmentation]]:
    from voxmill.decoding.clusters import Foreground

    values = prediction.volume.read()
    sizes = decoder.min_size or _sizes(space.steps)
    for threshold in decoder.foreground:
        foreground = Foreground(values, space, threshold)
        for candidate in _grid(
            seediness=decoder.seediness, recentre=decoder.recentre, leftovers=decoder.leftovers, min_size=sizes
        ):
            ids = foreground.clusters(**candidate)
            votes = [np.bincount(ids.ravel(), channel.ravel()) for channel in space.split(values).classes]
            segments = _by_class(ids, np.array(votes)).astype(np.uint64)
            yield {"foreground": threshold} | candidate, Segmentation.of(segments, prediction)


def decode_tracks(
    prediction: Prediction, space: EmbeddingSpace, decoder: EmbeddingDecoder, scale: float
) -> Iterator[tuple[Candidate, Segmentation]]:
    from voxmill.decoding.clusters import Foreground
    from voxmill.decoding.lineage import follow
    from voxmill.decoding.pieces import Painted
    from voxmill.decoding.videos import chain_clips

    assert prediction.clips
    sizes = decoder.min_size or _sizes(space.steps[1:])[:2]
    seeding = _grid(seediness=decoder.seediness, recentre=decoder.recentre, leftovers=decoder.leftovers, min_size=sizes)
    distances = decoder.distance or [float(f"{share * scale:.3g}") for share in DISTANCES]

    fixed = decoder.model_dump(include={"gap", "divisions"})

    def cluster(clip: np.ndarray) -> Iterator[np.ndarray]:
        for threshold in decoder.foreground:
            foreground = Foreground(clip, space, threshold)
            yield from (foreground.clusters(**candidate) for candidate in seeding)

    clusterings: list[Candidate] = [
        {"foreground": threshold} | own for threshold in decoder.foreground for own in seeding
    ]
    for clustering, pieces in zip(clusterings, chain_clips(prediction.volume, prediction.clips, space, cluster)):
        for following in _grid(lasting=decoder.lasting, distance=distances):
            tracks, parents = follow(pieces.frames, clustering["min_size"], **following, **fixed)
            columns = np.concatenate([frame.votes for frame in pieces.frames]).T
            votes = np.array([np.bincount(np.concatenate(tracks), column) for column in columns])
            painted = Painted(pieces, [_by_class(ids, votes) for ids in tracks])
            yield clustering | following, Segmentation.of(painted, prediction, parents)


def _grid(**options: list[Any]) -> list[Candidate]:
    return [dict(zip(options, values)) for values in itertools.product(*options.values())]


def _sizes(steps: Any) -> list[int]:
    return list(dict.fromkeys(round(np.prod(np.maximum(side / np.array(steps), 1))) for side in SMALLEST_SIDES))


def _by_class(ids: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """With several classes, a channel for each. `votes` is `(classes, ids)`."""
    if len(votes) < 2:
        return ids
    classes = votes[:, ids].argmax(axis=0)
    return np.stack([ids * (classes == number) for number in range(len(votes))])
