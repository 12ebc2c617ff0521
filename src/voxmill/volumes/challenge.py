"""Tracks in the result format of the Cell Tracking Challenge: a TIFF for each frame, and `res_track.txt`."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from voxmill.volumes.ids import ranked, run_starts


@dataclass
class Track:
    id: int
    first: int
    last: int
    parent: int


def write_challenge(
    folder: Path, frames: Iterable[np.ndarray], count: int, parents: Mapping[int, int], largest: int
) -> None:
    """Frames count from 0. The format knows no gaps, so a track goes on after one as its own only child.

    That child gets an id above the `largest`. All others keep theirs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    spare, tracks, latest = itertools.count(largest + 1), list[Track](), dict[int, Track]()
    for number, frame in enumerate(frames):
        ids = np.unique(np.append(frame.flat[run_starts(frame.ravel())], frame.dtype.type(0)))[1:].tolist()
        for id_ in ids:
            if id_ not in latest or latest[id_].last < number - 1:
                parent = latest.get(id_) or latest.get(parents.get(id_, 0))
                latest[id_] = Track(next(spare) if id_ in latest else id_, number, number, parent.id if parent else 0)
                tracks.append(latest[id_])
            latest[id_].last = number
        written = [0, *(latest[id_].id for id_ in ids)]
        values = np.array(written, np.promote_types(np.min_scalar_type(max(written)), np.uint16))[ranked(frame)]
        tifffile.imwrite(folder / f"mask{number:0{max(len(str(count - 1)), 3)}}.tif", values, compression="lzw")
    lines = (f"{t.id} {t.first} {t.last} {t.parent}\n" for t in sorted(tracks, key=lambda track: track.id))
    (folder / "res_track.txt").write_text("".join(lines), encoding="ascii")
