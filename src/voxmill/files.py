"""Helpers for files: writing that a crash cannot leave half done, and locks that die with their holder."""

import csv
import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from voxmill.errors import UserError

PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{8}-(.+)", re.DOTALL)
# A spreadsheet takes a cell that starts with one of these for a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# The errors of a file system that cannot lock or flush.
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
_held: set[IO[str]] = set()
"""The open files of the locks that this process holds."""


class LockBusy(UserError):
    """The error that another process holds a lock."""


def display_path(path: Path) -> str:
    """Return a path for a message: relative to the working directory if it lies within that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Remove a file or folder so that a crash leaves it whole or absent, and never half deleted."""
    remove(path.rename(partial_path(path)))


def files_in(path: Path) -> Iterator[Path]:
    """Yield all files and links at or below a path. Links are not followed."""
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir():
        for entry in sorted(path.iterdir()):
            yield from files_in(entry)


def flush(path: Path) -> None:
    """Return once a file's content, or a folder's list of names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, since they change it on the server at once.
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def flush_all(path: Path) -> None:
    """Flush a file, or a folder with all that it holds."""
    if path.is_dir():
        for entry in path.iterdir():
            flush_all(entry)
    flush(path)


def refresh_nfs_cache(folder: Path) -> None:
    """Make NFS forget that a name in this folder was absent.

    NFS remembers an absence for a minute, or until the folder is listed.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)


def partial_path(path: Path) -> Path:
    """Return a new, hidden name beside a path, for a file or folder that is not whole."""
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def scratch_path_for(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and remove whatever is still there afterwards. Errors name `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
    except OSError as error:
        # A failed write, as to a full disk, names no file, and the hidden name would mean nothing to the user.
        if error.errno and (error.filename is None or partial.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        remove(partial)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes `path` only when it is whole and on the disk."""
    with scratch_path_for(path) as partial:
        yield partial
        flush_all(partial)
        if partial.is_dir() and path.exists():
            # A folder cannot replace another in one operation.
            remove_atomically(path)
        partial.replace(path)
        flush(path.parent)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path`, or of anything in that folder, left. Hold its lock first."""
    for partial in [*path.parent.glob(".partial-*"), *path.glob(".partial-*")]:
        named = PARTIAL_NAME.fullmatch(partial.name)
        if named and (partial.parent == path or named[1] == path.name):
            remove(partial)


def write_text(path: Path, text: str) -> None:
    """Write text as UTF-8, atomically."""
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write a value as indented JSON, atomically."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table as CSV, atomically, with any text that looks like a formula escaped."""
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in itertools.chain([header], rows))


def _escape_formula(cell: Any) -> Any:
    """Keep a spreadsheet from running the user's text as a formula."""
    if not isinstance(cell, str) or not cell.startswith(FORMULA_STARTS):
        return cell
    try:
        float(cell)
    except ValueError:
        return f"'{cell}"
    return cell


def path_as_cell(path: str) -> str:
    """Return a path in a form that a spreadsheet takes for text, and that still leads to the same file.

    >>> path_as_cell("+Dox.tif"), path_as_cell("images/+Dox.tif")
    ('./+Dox.tif', 'images/+Dox.tif')
    """
    return f"./{path}" if path.startswith(FORMULA_STARTS) else path


def read_json(path: Path) -> Any:
    """Return the value in a JSON file."""
    return json.loads(path.read_bytes())


@contextmanager
def locked(path: Path, refusal: str | None = None, shared: bool = False) -> Iterator[None]:
    """Hold the lock at `path`, waiting for it if another process has it.

    Args:
        path: The lock's file, which is created if need be.
        refusal: If given, do not wait, but raise `LockBusy` with this text and the name of the holder.
        shared: Whether others may hold the lock as a shared one at the same time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise LockBusy(f"{refusal} ({path.read_text()}). Wait for it, or stop it.") from None
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            raise UserError(
                f"{path.parent} is on a file system without working locks (flock: {error.strerror}), so jobs could "
                "overwrite one another's results. Set `results` to a folder on another, or have it mounted with flock."
            ) from None
        refresh_nfs_cache(path.parent)
        job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        file.truncate(0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}{job}".encode())
        _held.add(file)
        try:
            yield
        finally:
            _held.remove(file)


def is_held(path: Path) -> bool:
    """Return whether a process holds the lock at `path` exclusively.

    Asking takes the lock for an instant, so ask only where a holder is expected.
    """
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _close_locks_after_fork() -> None:
    """Close the inherited locks in a forked child.

    A data worker would otherwise share its parent's locks, and keep them if the parent were killed.
    """
    for file in _held:
        file.close()


os.register_at_fork(after_in_child=_close_locks_after_fork)
