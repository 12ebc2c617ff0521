"""A stage as steps over blocks. Each block's outcome is kept until the stage ends, so none is worked on twice.

All jobs of a stage run the same code. One that has a share of a step finds the earlier steps done, works on its blocks,
and leaves. The last finds nearly everything done, and delivers the result.
"""

import errno
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from voxmill.files import atomic_write, flush, flush_all, locked, refresh_nfs_cache, remove, scratch_path_for
from voxmill.planning.jobs import JobShard
from voxmill.stages.records import read_block_result, write_block_result

Block = TypeVar("Block")
Outcome = TypeVar("Outcome")


class ShardDone(Exception):
    """The rest of the stage is for other jobs."""


def in_threads(work: Callable[[Block], object], blocks: Sequence[Block], threads: int) -> None:
    """The caller's own thread does the first, and so loads what all need. After a failure, no further one is begun."""
    alone = 1 if threads > 1 else len(blocks)
    for block in blocks[:alone]:
        work(block)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, blocks[alone:]))


@dataclass(frozen=True)
class BlockResults(Generic[Outcome]):
    """Those of a step, by the blocks' numbers. They are read when they are asked for."""

    folder: Path
    count: int

    def __getitem__(self, number: int) -> Outcome:
        return read_block_result(self.folder / str(number))

    def __iter__(self) -> Iterator[Outcome]:
        return map(self.__getitem__, range(self.count))

    def keep(self, number: int, outcome: Outcome) -> None:
        with atomic_write(self.folder / str(number)) as partial:
            write_block_result(partial, outcome)

    def missing(self, numbers: range) -> list[int]:
        present = {file.name for file in self.folder.iterdir()}
        return [number for number in numbers if str(number) not in present]


@dataclass(frozen=True)
class Phases:
    folder: Path
    share: JobShard | None = None

    @property
    def draft(self) -> Path:
        """Where the result grows."""
        return self.folder / "draft"

    def resume(self) -> None:
        """Without outcomes, whatever lies there is what a killed job left."""
        with locked(self.folder / "create.lock"):
            # A listing is up to date on NFS, and the answer to whether a path exists may not be.
            entries = [path for path in self.folder.iterdir() if path.suffix != ".lock"]
            if self._outcomes not in entries:
                for left in entries:
                    remove(left)

    def each(
        self, phase: str, blocks: Sequence[Block], work: Callable[[Block], Outcome], at_once: int = 1
    ) -> BlockResults[Outcome]:
        """Whatever the work writes must be that block's alone, and may be written again."""
        outcomes: BlockResults[Outcome] = BlockResults(self._outcomes / phase, len(blocks))
        outcomes.folder.mkdir(parents=True, exist_ok=True)

        def complete(numbers: range) -> None:
            in_threads(lambda number: outcomes.keep(number, work(blocks[number])), outcomes.missing(numbers), at_once)

        if self.share and self.share.step == phase:
            complete(self.share.of(len(blocks)))
            raise ShardDone
        if outcomes.missing(everything := range(len(blocks))):
            with locked(self.folder / "step.lock"):
                complete(everything)
        return outcomes

    def skip(self, *phases: str) -> None:
        """They were planned, and have turned out not to be needed."""
        if self.share and self.share.step in phases:
            raise ShardDone

    def require(self, path: Path, create: Callable[[Path], object]) -> None:
        """Create a folder unless another job has. That job's is never replaced: it may hold blocks already."""
        if path.exists():
            return
        with scratch_path_for(path) as partial:
            create(partial)
            flush_all(partial)
            try:
                partial.rename(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
        flush(path.parent)
        refresh_nfs_cache(path.parent)

    def release(self) -> None:
        """Make the drafts ready to be moved away. No outcome vouches for them any more."""
        self._forget()
        for left in [*self.folder.rglob("*.partial"), *self.folder.rglob(".partial-*")]:
            remove(left)

    def discard(self) -> None:
        self._forget()
        remove(self.folder)

    def _forget(self) -> None:
        """At once, so that no outcome vouches for a draft that has gone."""
        if self._outcomes.exists():
            self._outcomes.rename(self.folder / "spent")

    @property
    def _outcomes(self) -> Path:
        return self.folder / "block-outcomes"
