"""Pictures of single events."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from voxmill.files import atomic_write
from voxmill.sampling.batch import EventLocation

INCHES, TEXT = 1.9, 2.2


class Event(NamedTuple):
    place: EventLocation
    images: dict[str, np.ndarray]
    lines: list[str]


def draw_events(path: Path, events: Sequence[Event], title: str = "") -> None:
    """A row for each: its inputs as the network gets them, summed over their channels, and what is said of it."""
    rows = [[view for name, image in event.images.items() for view in _views(name, image)] for event in events]
    widths, height = [1] * len(rows[0]) + [TEXT], max(INCHES, 0.2 * len(events[0].lines) + 0.6)
    figure = Figure(figsize=(INCHES * sum(widths), height * len(rows) + 0.3 * bool(title)), layout="constrained")
    grid = figure.subplots(len(rows), len(widths), squeeze=False, width_ratios=widths)
    for event, views, (*panels, words) in zip(events, rows, grid):
        for axes, (name, view) in zip(panels, views):
            if view.ndim == 1:
                axes.stairs(view)
            else:
                axes.imshow(view, cmap="RdBu_r", norm=CenteredNorm(), origin="lower", aspect="auto")
            axes.set_title(name, fontsize=9)
            axes.tick_params(labelsize=7)
        lines = [f"row {event.place.row} of {Path(event.place.item).name}", "", *event.lines]
        words.text(0, 0.5, "\n".join(lines), fontsize=9, va="center", parse_math=False, in_layout=False)
        words.set_axis_off()
    figure.suptitle(title, fontsize=10)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def _views(name: str, image: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    summed = np.nan_to_num(image.sum(axis=0))
    if summed.ndim < 3:
        yield name, summed
        return
    for up, across in itertools.combinations(range(3), 2):
        yield f"{name}: axes {up} and {across}", summed.sum(axis=3 - up - across)
