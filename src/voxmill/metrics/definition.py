"""What a score means, in words for the report. Each module of scores has a table of these, named `DEFINITIONS`."""

from typing import NamedTuple

SHARE = "From 0 to 1; higher is better."
ERROR = "From 0 upwards; lower is better."


class Definition(NamedTuple):
    """A score in plain words. They say "voxel", for which the report writes "pixel" in 2D."""

    title: str
    meaning: str
    scale: str = SHARE
    """The score's range, and which end of it is better."""
    limits: tuple[float, float] | None = None
    """For an error with a scale of its own, the most that a good result has, and the most that a fair one has."""
