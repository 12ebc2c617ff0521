"""What a file holds, as a hash that is the same wherever and whenever it was copied."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from voxmill.errors import UserError
from voxmill.files import read_json, write_json
from voxmill.planning.keys import digest

LARGEST_HASHED = 4 * 2**30


class Identities:
    """Hashes of content, remembered by path, size and time."""

    def __init__(self, memory: Path) -> None:
        self.memory = memory
        self.known: dict[str, list] = read_json(memory) if memory.exists() else {}
        self.learned = False

    def of(self, content: Iterable[Path]) -> str:
        files = list(_files(content))
        if sum(file.stat().st_size for _, file in files) > LARGEST_HASHED:
            return digest([(name, *_size_and_time(file)) for name, file in files])
        return digest([(name, self.sha256(file)) for name, file in files])

    def sha256(self, file: Path) -> str:
        # The time of the last change of any kind also moves when a tool puts the old modification time back.
        path, seen = str(file.resolve()), [*_size_and_time(file), file.stat().st_ctime_ns]
        if self.known.get(path, [])[:-1] != seen:
            with file.open("rb") as opened:
                self.known[path] = [*seen, hashlib.file_digest(opened, "sha256").hexdigest()]
            self.learned = True
        return self.known[path][-1]

    def save(self) -> None:
        if self.learned:
            write_json(self.memory, self.known)


def stamp(content: Iterable[Path]) -> str:
    """Cheap to take again, to see whether an input changed after it was hashed."""
    return digest([(name, *_size_and_time(file)) for name, file in _files(content)])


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
