"""A video, cut into clips that overlap by half."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Clip(NamedTuple):
    layer: int
    frames: range


@dataclass(frozen=True)
class Clips:
    """Every second clip lies end to end with the next but one. So all fit in two layers, each like a video.

    >>> [tuple(clip.frames) for clip in Clips(4).touching(range(4))]
    [(-2, -1, 0, 1), (0, 1, 2, 3), (2, 3, 4, 5)]
    """

    length: int

    @property
    def layers(self) -> int:
        return min(self.length, 2)

    def touching(self, frames: range) -> Iterator[Clip]:
        shifts = [0, self.length // 2][: self.layers]
        for start in range(frames.start - self.length + 1, frames.stop):
            if start % self.length in shifts:
                yield Clip(shifts.index(start % self.length), range(start, start + self.length))

    def through(self, frames: int) -> Iterator[tuple[Clip, range]]:
        """Those that a video needs, cut to fit it, each with the frames that it sees better than any other.

        >>> [(tuple(clip.frames), tuple(own)) for clip, own in Clips(4).through(5)]
        [((0, 1, 2, 3), (0, 1, 2)), ((2, 3, 4), (3, 4))]
        """
        clips = (clip for clip in self.touching(range(frames)) if clip.frames.start >= 0)
        clip, first = next(clips), 0
        while clip.frames.stop < frames:
            following = next(clips)
            middle = (following.frames.start + clip.frames.stop + 1) // 2
            yield clip, range(first, middle)
            clip, first = following, middle
        yield Clip(clip.layer, range(clip.frames.start, frames)), range(first, frames)
