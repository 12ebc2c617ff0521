"""Which track is whose parent, from a table like the Cell Tracking Challenge's."""

import re
from decimal import Decimal
from pathlib import Path

from voxmill.config.images.datasets import ImageDataset
from voxmill.errors import UserError, format_value
from voxmill.planning.images.origins import CTC_TRACKS
from voxmill.planning.images.plan import Span
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.readers import ArrayLocation
from voxmill.volumes.readers.listing import expanded

LARGEST_TABLE = 2**26
COLUMNS = "Each line has a track's id, its first frame, its last frame, and its parent or 0. There is no header."


def find_lineage(dataset: ImageDataset, labels: ArrayLocation | None, geometry: Geometry, alone: bool) -> Path | None:
    """`alone` is false for an item of a collection."""
    if dataset.lineage:
        if "t" not in geometry.axes:
            raise UserError("these data have no time. Remove it, or give `axes: tyx`.")
        if not alone:
            raise UserError(f"one table cannot serve several videos. Put a {CTC_TRACKS} beside the labels of each.")
        return expanded(dataset.lineage)
    if labels and labels.stacked == "t" and not (dataset.labels and dataset.labels.connected):
        beside = labels.files[0].with_name(CTC_TRACKS)
        return beside if beside.exists() else None
    return None


def read_lineage(file: Path) -> dict[int, Span]:
    if not file.is_file():
        raise UserError(f"{file} is no file. Relative paths start at {Path.cwd()}.")
    if file.stat().st_size > LARGEST_TABLE:
        raise UserError(f"{file} is larger than {LARGEST_TABLE // 2**20} MiB, which is the limit. Split the video.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is no text in UTF-8. Name the table of tracks, saved as that.") from None
    tracks: dict[int, Span] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        cells = [_whole(cell) for cell in re.findall(r'[^\s,;"]+', line)]
        if cells and (len(cells) != 4 or min(cells) < 0):
            raise UserError(f"{file}, line {number}: {format_value(line)} is not four whole numbers. {COLUMNS}")
        if cells:
            track, first, last, parent = cells
            if track in tracks or first > last or not track:
                cause = "occurs twice" if track in tracks else "ends before it begins" if track else "is the background"
                raise UserError(f"{file}, line {number}: track {track} {cause}. {COLUMNS}")
            tracks[track] = Span(first, last, parent)
    if not tracks:
        raise UserError(f"{file} is empty. {COLUMNS}")
    for track, (first, _, parent) in tracks.items():
        if parent and (parent not in tracks or tracks[parent].last >= first):
            cause = "has not ended when it begins" if parent in tracks else "has no line"
            raise UserError(f"{file}: the parent {parent} of track {track} {cause}. {COLUMNS}")
    return tracks


def _whole(cell: str) -> int:
    """Or −1. NumPy writes whole numbers with an exponent.

    >>> _whole("1.200000000000000000e+01"), _whole("1.5")
    (12, -1)
    """
    number = Decimal(cell) if re.fullmatch(r"[0-9]{1,20}(\.[0-9]{0,20})?([eE]\+?[0-9]{1,2})?", cell) else Decimal(-1)
    return int(number) if number == int(number) else -1
