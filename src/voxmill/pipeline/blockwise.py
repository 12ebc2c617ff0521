"""Blockwise processing: a stage as phases over blocks, whose results are kept so that no block is worked on twice.

All jobs of a stage run the same code. A shard, which does part of one phase, finds the earlier phases done, works on
its blocks, and leaves. The last job finds nearly everything done, and delivers the result.

Each block's outcome is kept until the stage ends, as JSON and NumPy arrays in a ZIP archive. Others may write to a
shared results folder, so reading an outcome must run no code from it, as unpickling would.
"""

import dataclasses
import errno
import itertools
import json
import pkgutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from voxmill.errors import DamagedResult
from voxmill.files import atomic_write, flush, flush_all, locked, refresh_nfs_cache, remove, scratch_path_for
from voxmill.pipeline.jobs import JobShard
from voxmill.pipeline.relay import ProgressMeter

Block = TypeVar("Block")
Outcome = TypeVar("Outcome")
# The named tuples and data classes that an outcome may hold. A file can name no others.
RECORDS = {
    "voxmill.decoding.agglomeration:RegionGraph",
    "voxmill.decoding.block_graph:Merged",
    "voxmill.decoding.block_graph:Piece",
    "voxmill.decoding.block_graph:Subgraph",
    "voxmill.decoding.measurements:Moments",
    "voxmill.metrics.classes:SurfaceDistance",
    "voxmill.sampling.normalisation:Normalisation",
    "voxmill.images.statistics:BlockStatistics",
    "voxmill.images.dataset:TargetCounts",
    "voxmill.images.score:RatedSection",
    "voxmill.targets.partial_labels:Samples",
    "voxmill.targets.labels:LabelStatistics",
    "voxmill.training.timing:Lap",
    "voxmill.volumes.box:Box",
    "voxmill.volumes.ids:Overlaps",
    "voxmill.volumes.section_joining:Renumbering",
}
COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
MAPPINGS: dict[str, type] = {"dict": dict, "Counter": Counter}
TREE = "outcome.json"


class ShardDone(Exception):
    """The signal that a shard has done its blocks, and that the rest of the stage is for other jobs."""


def in_threads(work: Callable[[Block], object], blocks: Sequence[Block], threads: int) -> None:
    """Call `work` on each block, in that many threads.

    The caller's own thread does the first block, and so loads what all need. After a failure, no further one is begun.
    """
    alone = 1 if threads > 1 else len(blocks)
    for block in blocks[:alone]:
        work(block)
    if blocks[alone:]:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, blocks[alone:]))


@dataclass(frozen=True)
class BlockResults(Generic[Outcome]):
    """The outcomes of one phase, by the blocks' numbers. Each is read when it is asked for."""

    folder: Path
    count: int

    def __getitem__(self, number: int) -> Outcome:
        """Read the outcome of a block."""
        return read_block_result(self.folder / str(number))

    def __iter__(self) -> Iterator[Outcome]:
        """Read the outcomes of all blocks in turn."""
        return map(self.__getitem__, range(self.count))

    def keep(self, number: int, outcome: Outcome) -> None:
        """Store the outcome of a block."""
        with atomic_write(self.folder / str(number)) as partial:
            write_block_result(partial, outcome)

    def missing(self, numbers: range) -> list[int]:
        """Return those of the blocks' numbers that have no outcome yet."""
        present = {file.name for file in self.folder.iterdir()}
        return [number for number in numbers if str(number) not in present]


@dataclass(frozen=True)
class Phases:
    """The working folder of a stage, as one of its jobs sees it: a shard, or else the job that finishes the stage."""

    folder: Path
    shard: JobShard | None = None

    @property
    def draft(self) -> Path:
        """The path where the stage's result is put together."""
        return self.folder / "draft"

    def resume(self) -> None:
        """Empty the folder unless it holds outcomes. Without them, whatever lies there is what a killed job left."""
        with locked(self.folder / "create.lock"):
            # A listing is up to date on NFS, and the answer to whether a path exists may not be.
            entries = [path for path in self.folder.iterdir() if path.suffix != ".lock"]
            if self._outcomes not in entries:
                for leftover in entries:
                    remove(leftover)

    def each(
        self,
        phase: str,
        blocks: Sequence[Block],
        work: Callable[[Block], Outcome],
        at_once: int = 1,
        interleaved: bool = False,
    ) -> BlockResults[Outcome]:
        """Run a phase: call `work` on each block that has no outcome yet, and return the outcomes of all.

        A shard of this phase does only its own blocks, and then raises `ShardDone`. Whatever `work` writes must be
        that block's alone, and may be written again. Shards take turns at the blocks if they are `interleaved`, which
        evens out their work where only some blocks have any.
        """
        outcomes: BlockResults[Outcome] = BlockResults(self._outcomes / phase, len(blocks))
        outcomes.folder.mkdir(parents=True, exist_ok=True)

        def complete(numbers: range) -> None:
            missing = outcomes.missing(numbers)
            meter = ProgressMeter(len(numbers))
            counter = itertools.count(len(numbers) - len(missing) + 1)

            def complete_block(number: int) -> None:
                outcomes.keep(number, work(blocks[number]))
                done = next(counter)
                if len(numbers) > 1:
                    meter.update(done, f"block {done} of {len(numbers)} in the phase '{phase}'")

            in_threads(complete_block, missing, at_once)

        if self.shard and self.shard.phase == phase:
            complete(self.shard.of(len(blocks), interleaved))
            raise ShardDone
        everything = range(len(blocks))
        if outcomes.missing(everything):
            with locked(self.folder / "step.lock"):
                complete(everything)
        return outcomes

    def skip(self, *phases: str) -> None:
        """End a shard of any phase whose name starts so. It was planned, but has turned out not to be needed."""
        if self.shard and self.shard.phase.startswith(phases):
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
        """Delete the folder, with all outcomes and drafts."""
        self._forget()
        remove(self.folder)

    def _forget(self) -> None:
        """Set all outcomes aside at once, so that none vouches for a draft that has gone."""
        if self._outcomes.exists():
            self._outcomes.rename(self.folder / "spent")

    @property
    def _outcomes(self) -> Path:
        return self.folder / "block-outcomes"


class PhasesInMemory:
    """Runs phases as `Phases` does, but in one go and without any file."""

    def each(
        self,
        phase: str,
        blocks: Sequence[Block],
        work: Callable[[Block], Outcome],
        at_once: int = 1,
        interleaved: bool = False,
    ) -> list[Outcome]:
        """Call `work` on each block, and return the outcomes."""
        outcomes = {}
        in_threads(lambda number: outcomes.update({number: work(blocks[number])}), range(len(blocks)), at_once)
        return [outcomes[number] for number in range(len(blocks))]

    def skip(self, *phases: str) -> None:
        """Do nothing, since there are no shards."""


def write_block_result(path: Path, value: Any) -> None:
    """Write a block's outcome, which may hold plain values, collections, NumPy arrays and `RECORDS`."""
    arrays: list[np.ndarray] = []
    tree = _encoded(value, arrays)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(TREE, json.dumps(tree))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_block_result(path: Path) -> Any:
    """Read a block's outcome, or raise `DamagedResult` if its file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _decoded(json.loads(archive.read(TREE)), archive)
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise DamagedResult(path) from error


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return a plain value as it is, and any other as its kind and its content."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return ["scalar", [value.dtype.str, value.item()]]
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if kind in COLLECTIONS.values():
        return [kind.__name__, [_encoded(member, arrays) for member in value]]
    if kind in MAPPINGS.values():
        return [kind.__name__, [[_encoded(part, arrays) for part in entry] for entry in value.items()]]
    name = f"{kind.__module__}:{kind.__name__}"
    if name not in RECORDS:
        raise TypeError(f"A block's outcome holds a {name}. Add it to RECORDS in {__name__}.")
    members = value if isinstance(value, tuple) else [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [name, [_encoded(member, arrays) for member in members]]


def _decoded(tree: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind == "array":
        with archive.open(f"{content}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    if kind in MAPPINGS:
        return MAPPINGS[kind]({_decoded(key, archive): _decoded(value, archive) for key, value in content})
    members = [_decoded(member, archive) for member in content]
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](members)
    if kind not in RECORDS:
        raise ValueError(f"{kind} is no record.")
    return pkgutil.resolve_name(kind)(*members)
