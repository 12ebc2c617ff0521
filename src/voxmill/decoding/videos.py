"""The embedding prediction of a video, to the pieces of its chains. Two clips are in memory at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from voxmill.decoding.embeddings import EmbeddingSpace
from voxmill.decoding.linking import Linker
from voxmill.decoding.pieces import Pieces
from voxmill.volumes.box import Box
from voxmill.volumes.clips import Clips
from voxmill.volumes.volume import Volume


def chain_clips(
    prediction: Volume, clips: Clips, space: EmbeddingSpace, cluster: Callable[[np.ndarray], Iterator[np.ndarray]]
) -> Iterator[Pieces]:
    """`cluster` may give several candidates for a clip, and each leads to pieces of its own."""
    frames, *plane = prediction.shape
    results: dict[int, tuple[Linker, Pieces]] = {}
    for clip, own in clips.through(frames):
        layers = prediction.read(Box((clip.frames.start, 0, 0), (clip.frames.stop, *plane)))
        values = np.split(layers, clips.layers)[clip.layer]
        for number, ids in enumerate(cluster(values)):
            if number not in results:
                results[number] = Linker(), Pieces(tuple(plane), prediction.geometry.voxel_size[1:])
            linker, pieces = results[number]
            chains = linker.chains(clip.frames, ids)
            for frame in map(clip.frames.index, own):
                pieces.add(chains[frame], space.split(values[:, frame]).classes)
    return (pieces for _, pieces in results.values())
