"""Keys and hashes. A result is named by what made it, and an input by what it holds, wherever it was copied."""

import bisect
import filecmp
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from voxmill.errors import UserError
from voxmill.files import read_json, write_json
from voxmill.io.stored import StoredArray
from voxmill.volumes.box import Box, halve_to_fit

# The largest input, in bytes, that is hashed whole, and the same for one file among many.
LARGEST_HASHED = 4 * 2**30
LARGEST_AMONG_MANY = 64 * 2**20
# A larger input is sampled in this many pieces, evenly spread from its first byte to its last.
PIECES = 256
PIECES_AMONG_MANY = 32
PIECE_BYTES = 2**16
VALUES_AT_ONCE = 2**24


def digest(*parts: Any) -> str:
    """Return a short hash of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class HashCache:
    """A cache of the hashes of inputs, which it remembers by path, size and time."""

    def __init__(self, memory: Path | None) -> None:
        """Load the cache from the file `memory`. Without one, no result is stored, so names, sizes and times do."""
        self.memory = memory
        self.known: dict[str, list] = {}
        with suppress(OSError, ValueError):
            self.known = read_json(memory) if memory else {}
        self.sampled: dict[str, list[Path]] = {}
        self.learned = False

    def of(self, stored: StoredArray) -> str:
        """Return the identity of a stored array: a hash that is the same wherever and whenever it was copied."""
        if not self.memory:
            return file_stamp(stored.content)
        files = list(_files(stored.content))
        data = stored.data
        if stored.shares_file and math.prod(data.shape) * data.dtype.itemsize <= LARGEST_HASHED:
            # It is hashed by its values, so that a change to the array beside it is none to this one.
            return self._remembered([file for _, file in files], stored.name, lambda: _hash_values(data))
        # A Zarr array has files of its own; within a file, its name tells it from the others.
        part = stored.name if stored.content[0].is_file() else ""
        if sum(file.stat().st_size for _, file in files) > LARGEST_HASHED:
            content = [file for _, file in files]
            former = digest(part, file_stamp(stored.content))
            return self._by_samples(content, former, _hash_samples(content, PIECES))
        return digest(part, [(name, self.sha256(file)) for name, file in files])

    def of_one_among_many(self, file: Path) -> str:
        """Return the identity of one file of a collection.

        Thousands of large files cannot all be read to plan, so a large one is known by its size, time and samples.
        """
        if self.memory and file.stat().st_size <= LARGEST_AMONG_MANY:
            return self.sha256(file)
        former = self._remembered([file], "ends", lambda: digest(_size_and_time(file), _hash_ends(file)))
        samples = self._remembered([file], "samples", lambda: _hash_samples([file], PIECES_AMONG_MANY))
        return self._by_samples([file], former, samples) if self.memory else digest(former, samples)

    def _by_samples(self, files: list[Path], former: str, samples: str) -> str:
        """Return the identity of an input that is too large to hash. `former` is what voxmill 0.1 knew it by."""
        identity = digest(former, samples)
        self._check_same(self.sampled.setdefault(identity, files), files)
        # What 0.1 made of it stays in use, if it is the only input that can have been meant.
        heir = f"former identity {former}"
        if heir not in self.known and self._planned_sources.get(former) == 1:
            self.known[heir] = [identity]
            self.learned = True
        return former if self.known.get(heir) == [identity] else identity

    def _check_same(self, known_files: list[Path], new_files: list[Path]) -> None:
        """Refuse two inputs that agree in size, time and samples, unless they are copies."""
        pairs = [(file, other) for file, other in zip(known_files, new_files) if not file.samefile(other)]

        def first_difference() -> str:
            return next((f"{file} and {other}" for file, other in pairs if not filecmp.cmp(file, other, False)), "")

        if pairs and (different := self._remembered([*new_files, *known_files], "twin", first_difference)):
            raise UserError(
                f"{different} differ, but have the same size and time, and agree wherever they were sampled. "
                "Give one of them a new time with `touch`, so that they are not taken for one."
            )

    @cached_property
    def _planned_sources(self) -> dict[str, int]:
        """For each identity in the experiments' stored plans, from how many different files it was taken."""
        if not self.memory:
            return {}
        sources: dict[str, set[str]] = {}

        def note(entry: dict[str, Any]) -> dict[str, Any]:
            if isinstance(identity := entry.get("identity"), str):
                source = entry.get("path") or (entry.get("origin") or {}).get("files")
                sources.setdefault(identity, set()).add(json.dumps(source))
            return entry

        for plan in self.memory.parents[1].glob("*/.state/plans/[!.]*.json"):
            with suppress(OSError, ValueError):
                for line in plan.read_bytes().splitlines():
                    json.loads(line, object_hook=note)
        return {identity: len(files) for identity, files in sources.items()}

    def fact(self, content: Sequence[Path], question: str, compute: Callable[[], str]) -> str:
        """Return the remembered answer to any other question that takes reading an input's files, or compute it."""
        return self._remembered([content[0]], digest(question), compute) if content else compute()

    def sha256(self, file: Path) -> str:
        """Return the SHA-256 checksum of a file, which is read only if it has changed."""
        return self._remembered([file], "", lambda: hash_file(file))

    def _remembered(self, files: list[Path], part: str, compute: Callable[[], str]) -> str:
        """Return what was remembered for that part of those files, or compute it anew if they have changed."""
        # The time of the last change of any kind also moves when a tool puts the old modification time back.
        name = str(files[0].resolve() / part)
        seen = [[*_size_and_time(file), file.stat().st_ctime_ns] for file in files]
        if self.known.get(name, [])[:-1] != seen:
            self.known[name] = [*seen, compute()]
            self.learned = True
        return self.known[name][-1]

    def save(self) -> None:
        """Remember the hashes, if the results can be written to. Looking at read-only ones needs no memory."""
        if self.learned and self.memory:
            with suppress(OSError):
                write_json(self.memory, self.known)


def file_stamp(content: Iterable[Path]) -> str:
    """Return a hash of the files' names, sizes and times, which cheaply shows whether an input has changed."""
    return digest([(name, *_size_and_time(file)) for name, file in _files(content)])


def hash_file(file: Path) -> str:
    """Return the SHA-256 checksum of a file."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _hash_ends(file: Path) -> str:
    with file.open("rb") as opened:
        head = opened.read(PIECE_BYTES)
        opened.seek(max(file.stat().st_size - PIECE_BYTES, 0))
        return hashlib.sha256(head + opened.read()).hexdigest()


def _hash_samples(files: list[Path], pieces: int) -> str:
    """Hash pieces that are evenly spread over those files, as if they were laid end to end."""
    sizes = [file.stat().st_size for file in files]
    starts = list(itertools.accumulate(sizes, initial=0))
    running = hashlib.sha256()
    for piece in range(pieces):
        place = max(starts[-1] - PIECE_BYTES, 0) * piece // (pieces - 1)
        number = bisect.bisect_right(starts, place, hi=len(files)) - 1
        with files[number].open("rb") as opened:
            opened.seek(place - starts[number])
            running.update(opened.read(PIECE_BYTES))
    return running.hexdigest()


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
