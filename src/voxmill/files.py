"""Writing that a crash cannot leave half done, and locks that die with their holder."""

import csv
import fcntl
import itertools
import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from voxmill.errors import UserError

_held: set[IO[str]] = set()


class Busy(UserError):
    """Another process holds the lock."""


def shortened(path: Path) -> str:
    """For messages: from the working directory, if the path is in it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes `path` only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        if partial.is_file():
            with partial.open("rb") as written:
                os.fsync(written.fileno())
        elif path.exists():
            # A folder cannot replace another in one step, but it can be absent rather than half deleted.
            old = path.rename(partial.with_name(f"{partial.name}.old"))
            remove(old)
        partial.replace(path)
    except OSError as error:
        # A failed write, as to a full disk, names no file, and the hidden name would mean nothing to the user.
        if error.errno and (error.filename is None or partial.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        remove(partial)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path`, or of anything in that folder, left. Hold its lock first."""
    for partial in [*path.parent.glob(f".partial-*-{path.name}"), *path.glob(".partial-*")]:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in itertools.chain([header], rows))


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running the user's text as a formula."""
    if not isinstance(cell, str) or not cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def locked(path: Path, refusal: str | None = None, shared: bool = False) -> Iterator[None]:
    """Hold the lock at `path`. Wait for it, or with a `refusal` raise that at once and name the holder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise Busy(f"{refusal} ({path.read_text()}). Wait for it, or stop it.") from None
        job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        file.truncate(0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}{job}".encode())
        _held.add(file)
        try:
            yield
        finally:
            _held.remove(file)


def is_held(path: Path) -> bool:
    """Asking takes the lock for an instant, so ask only where a holder is expected."""
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _let_go() -> None:
    """A forked data worker would share its parent's locks, and keep them if the parent were killed."""
    for file in _held:
        file.close()


os.register_at_fork(after_in_child=_let_go)
