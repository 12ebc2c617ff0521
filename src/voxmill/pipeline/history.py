"""Reading `history.csv` from its end, so that the cost follows the rows that are wanted and not the file's length."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

CLOCK_COLUMN = "unix_time"
"""The column that says when an iteration ended, in seconds since 1970. Rows that voxmill 0.1 wrote have none."""
BYTES_AT_ONCE = 2**14

Row = dict[str, float]
"""The values of one iteration by their column, without those that were not taken in it."""


def rows_from_the_end(file: Path) -> Iterator[Row]:
    """Yield the rows of a history, the newest first. A history that does not exist has none."""
    if not file.exists():
        return
    with file.open("rb") as opened:
        columns = opened.readline().decode().rstrip().split(",")
        for line in _lines_from_the_end(opened, start=opened.tell()):
            cells = line.rstrip().split(b",")
            yield {column: float(cell) for column, cell in zip(columns, cells) if cell}


def _lines_from_the_end(file: BinaryIO, start: int) -> Iterator[bytes]:
    """Yield the whole lines after the byte `start`, the last first. The trainer may be in the middle of another."""
    position = file.seek(0, os.SEEK_END)
    line_end = b""
    is_in_unfinished_line = True
    while position > start:
        size = min(BYTES_AT_ONCE, position - start)
        position = file.seek(position - size)
        # The first piece may be only the end of a line, which the next block completes.
        line_end, *lines = (file.read(size) + line_end).split(b"\n")
        if lines and is_in_unfinished_line:
            lines.pop()
            is_in_unfinished_line = False
        yield from filter(None, reversed(lines))
    if line_end and not is_in_unfinished_line:
        yield line_end
