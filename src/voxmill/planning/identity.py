"""What an input holds, as a hash that is the same wherever and whenever it was copied."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from voxmill.errors import UserError
from voxmill.files import read_json, write_json
from voxmill.planning.keys import digest
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.readers.stored import Stored

LARGEST_HASHED = 4 * 2**30
LARGEST_AMONG_MANY, END = 64 * 2**20, 2**16
VALUES_AT_ONCE = 2**24


class Identities:
    """Hashes of content, remembered by path, size and time."""

    def __init__(self, memory: Path | None) -> None:
        """Without a `memory`, nothing is stored under them, so names, sizes and times will do."""
        self.memory = memory
        self.known: dict[str, list] = read_json(memory) if memory and memory.exists() else {}
        self.learned = False

    def of(self, stored: Stored) -> str:
        if not self.memory:
            return stamp(stored.content)
        files, data = list(_files(stored.content)), stored.data
        if stored.shares_file and math.prod(data.shape) * data.dtype.itemsize <= LARGEST_HASHED:
            # By its values, so that a change to the array beside it is none to this one.
            return self._remembered([file for _, file in files], stored.name, lambda: _hash_values(data))
        # A Zarr array has files of its own; within a file, its name tells it from the others.
        part = stored.name if stored.content[0].is_file() else ""
        if sum(file.stat().st_size for _, file in files) > LARGEST_HASHED:
            return digest(part, stamp(stored.content))
        return digest(part, [(name, self.sha256(file)) for name, file in files])

    def of_one_among_many(self, file: Path) -> str:
        """Thousands of large files cannot all be read to plan, so such a one is known by its size, time and ends."""
        if self.memory and file.stat().st_size <= LARGEST_AMONG_MANY:
            return self.sha256(file)
        return self._remembered([file], "ends", lambda: digest(_size_and_time(file), _hash_ends(file)))

    def fact(self, stored: Stored, question: str, compute: Callable[[], str]) -> str:
        """Anything else that takes reading all of an input."""
        return self._remembered([stored.content[0]], digest(question), compute)

    def sha256(self, file: Path) -> str:
        return self._remembered([file], "", lambda: hash_file(file))

    def _remembered(self, files: list[Path], part: str, compute: Callable[[], str]) -> str:
        # The time of the last change of any kind also moves when a tool puts the old modification time back.
        name, seen = str(files[0].resolve() / part), [[*_size_and_time(f), f.stat().st_ctime_ns] for f in files]
        if self.known.get(name, [])[:-1] != seen:
            self.known[name] = [*seen, compute()]
            self.learned = True
        return self.known[name][-1]

    def save(self) -> None:
        if self.learned and self.memory:
            write_json(self.memory, self.known)


def stamp(content: Iterable[Path]) -> str:
    """Cheap to take again, to see whether an input changed after it was hashed."""
    return digest([(name, *_size_and_time(file)) for name, file in _files(content)])


def hash_file(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _hash_ends(file: Path) -> str:
    with file.open("rb") as opened:
        head = opened.read(END)
        opened.seek(max(file.stat().st_size - END, 0))
        return hashlib.sha256(head + opened.read()).hexdigest()


def _hash_values(data: Any) -> str:
    running = hashlib.sha256(data.dtype.str.encode())
    for box in Box.of(data.shape).blocks(halve_to_fit(data.shape, VALUES_AT_ONCE)):
        running.update(data[box.index].tobytes())
    return running.hexdigest()


def _size_and_time(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _files(content: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    for path in content:
        if not path.exists():
            raise UserError(f"{path}, which holds a part of it, does not exist. Put that file back.")
        if path.is_file():
            yield "", path
        for folder, _, names in sorted(os.walk(path, followlinks=True)):
            files = (Path(folder, name) for name in sorted(names) if name != ".DS_Store")
            yield from ((file.relative_to(path).as_posix(), file) for file in files)
