"""The hidden folder beside the output of `voxmill predict`, by which the same command carries on where it stopped."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from voxmill.files import locked, remove, write_text
from voxmill.pipeline.hashing import digest


class Journal:
    """The record of the images that a command has finished, and the place where it works on the others.

    The command is known by a key. What another command has left is not carried on.
    """

    def __init__(self, output: Path, key: str) -> None:
        self.output = output
        self.folder = output.with_name(f".unfinished-{output.name}")
        self.file = self.folder / f"{key}.jsonl"

    @property
    def has_delivered(self) -> bool:
        """Whether the same command has begun to write the output."""
        return bool(self.read())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder. It is removed in the end unless there is work in it to carry on from."""
        with locked(self.folder / "lock", f"{self.output} is being written by another command"):
            if not self.file.exists():
                for entry in self.folder.iterdir():
                    if entry.name != "lock":
                        remove(entry)
                write_text(self.file, "")
            try:
                yield
            finally:
                if not self.file.exists():
                    remove(self.folder)

    def end(self) -> None:
        """Say that nothing is left to carry on from."""
        self.file.unlink()

    def read(self) -> dict[str, dict[str, Any]]:
        """Return the record of each finished image, by its name. A line that a crash has cut short is none."""
        records = {}
        with suppress(FileNotFoundError), self.file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    name, record = json.loads(line)
                    records[name] = record
        return records

    def add(self, name: str, record: dict[str, Any]) -> None:
        """Note that an image is finished."""
        with self.file.open("a", encoding="ascii") as lines:
            lines.write(f"\n{json.dumps([name, record])}")

    def place_of(self, name: str, stamp: str) -> Path:
        """Return the folder for the work on an image, as long as its files have that stamp."""
        return self.folder / digest(name, stamp)
