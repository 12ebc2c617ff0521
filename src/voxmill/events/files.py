"""Files of events: those that have the same rows, and opening one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from voxmill.errors import UserError, error_prefix
from voxmill.events.tables import Table
from voxmill.volumes.readers.stored import wrap_read_errors

ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class EventFile:
    path: Path
    identity: str
    seen: tuple[int, int] | None = None
    """Its size and time when it was planned. A generated file has none."""

    def open(self) -> h5py.File:
        status = self.path.stat()
        if self.seen not in (None, (status.st_size, status.st_mtime_ns)):
            raise UserError("it changed after the jobs were planned. Call snakemake again.")
        return h5py.File(self.path, "r")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with wrap_read_errors(self.path), error_prefix(self.path):
            yield


@dataclass(frozen=True)
class EventItem:
    """The rows from `start` to `stop` of a file for each input."""

    files: dict[str, EventFile]
    start: int
    stop: int
    chunk: int
    """The most rows that any of them decompresses at once."""
    row_bytes: int
    """Of all inputs."""

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def name(self) -> str:
        return str(next(iter(self.files.values())).path)

    def pieces(self, length: int) -> list[range]:
        """Cut at multiples of that length, as chunks are."""
        cuts = [self.start, *range((self.start // length + 1) * length, self.stop, length), self.stop]
        return list(map(range, cuts, cuts[1:]))

    def columns(self, table: str, names: Sequence[str], compared: Sequence[str]) -> Iterator[tuple[range, dict]]:
        """Piece by piece. Where several of its files have the table, those `compared` must agree."""
        for rows in self.pieces(ROWS_AT_ONCE):
            found: dict[str, tuple[EventFile, np.ndarray]] = {}
            for file in dict.fromkeys(self.files.values()):
                for name, values in _read(file, table, [*names, *compared], rows).items():
                    first, theirs = found.setdefault(name, (file, values))
                    if name in compared and file != first and (differs := _differs(values, theirs)).any():
                        raise UserError(
                            f"{first.path} and {file.path} differ in {name}, in row {rows[differs.argmax()]}, so they "
                            "are not of the same events. List the files of all inputs in the same order."
                        )
            yield rows, {name: found[name][1] for name in names}


def _read(file: EventFile, table: str, names: list[str], rows: range) -> dict[str, np.ndarray]:
    with file.blamed(), file.open() as opened:
        if table not in opened:
            return {}
        stored = Table(opened[table])
        return stored.read((name for name in dict.fromkeys(names) if name in stored.columns), rows.start, rows.stop)


def _differs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """One file may have fewer bits than the other."""
    if ours.dtype.kind == theirs.dtype.kind == "f" and ours.dtype != theirs.dtype:
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return (ours != theirs) & ((ours == ours) | (theirs == theirs))
