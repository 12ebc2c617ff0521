"""Stopping a job when the process that started it asks for that, or dies.

Snakemake passes no signal on, so each job watches for itself. A request to stop is a file. That reaches jobs on other
nodes, and jobs that are only just starting.

`ignore_closed_pipes` lets a process that is stopping outlive the reader of its output, as when `snakemake | tee` is
told to stop.
"""

import atexit
import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

PARENT_VARIABLE = "VOXMILL_CALLER"
SECONDS_BETWEEN_LOOKS = 0.2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParentProcess:
    """The process that started the jobs, as they know it from their environment."""

    host: str
    pid: int
    request: str
    """The path of the file that asks its jobs to stop."""

    @staticmethod
    def announce(folder: Path) -> "ParentProcess":
        """Make this process the parent of the jobs that are started from here on. Its request will lie in `folder`."""
        host = _process_space()
        pid = os.getpid()
        parent = ParentProcess(host, pid, str(folder.absolute() / f"stop-{host}-{pid}"))
        # Hexadecimal passes through any shell and scheduler as it is.
        os.environ[PARENT_VARIABLE] = json.dumps([parent.host, parent.pid, parent.request]).encode().hex()
        return parent

    def stop_jobs(self) -> None:
        """Ask all jobs of this parent to stop."""
        Path(self.request).touch()

    def reason_to_stop(self) -> str | None:
        """Return why a job should stop, as words about its parent, or `None` if it should go on."""
        with suppress(OSError):
            if Path(self.request).exists():
                return "was told to stop"
        if self.host != _process_space():
            return None
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                return None
        return "is gone"


def _process_space() -> str:
    """Return a name for the space in which a process id means the same process.

    A container may share its host's name, but not its ids.
    """
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname() + (f"-{namespace.stat().st_ino}" if namespace.exists() else "")


@contextmanager
def stop_with_parent() -> Iterator[None]:
    """Send this process SIGTERM if, during the block, its parent, if it has one, asks for that or dies."""
    ended = threading.Event()

    def watch(parent: ParentProcess) -> None:
        while not ended.wait(SECONDS_BETWEEN_LOOKS):
            if reason := parent.reason_to_stop():
                log.info("process %d, which started this one, %s", parent.pid, reason)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if PARENT_VARIABLE in os.environ:
        parent = ParentProcess(*json.loads(bytes.fromhex(os.environ[PARENT_VARIABLE])))
        threading.Thread(target=watch, args=[parent], daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def ignore_closed_pipes() -> None:
    """From now on, send what nobody reads to the null device, for this process and those that it starts.

    Snakemake's logger would raise in whichever thread writes next. That skips the report, or leaves the scheduler
    waiting for ever with the experiment locked.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            # Loggers hold these very objects already, so it would not do to replace them.
            stream.write = _discarding_if_closed(stream.write, stream.fileno())  # type: ignore[method-assign]
            stream.flush = _discarding_if_closed(stream.flush, stream.fileno())  # type: ignore[method-assign]


def collect_garbage_rarely() -> None:
    """Spare a short-lived process most searches for garbage.

    Importing torch or MLflow makes many objects and no garbage, and searching would take a fifth of that time. The
    last search, when Python ends, would take longer than many a job.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _discarding_if_closed(method: Callable[..., Any], descriptor: int) -> Callable[..., Any]:
    """Wrap a stream's method so that, once the pipe is broken, it writes to the null device."""

    def attempt(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)
            return method(*arguments)

    return attempt
