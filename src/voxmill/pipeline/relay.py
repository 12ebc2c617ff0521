"""How a job's messages and progress reach the terminal: as lines of JSON in a file, which Snakemake's process reads.

So only one process writes to the terminal, however many jobs run, and a job on another node is heard as a local one is.
"""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

RELAY_VARIABLE = "VOXMILL_RELAY"
"""The variable that names a job's file, also to the processes that the job starts."""
# Progress is sent at intervals of this share of the time that has passed, within those bounds in seconds.
INTERVAL_SHARE = 1 / 200
SHORTEST_INTERVAL = 0.5
LONGEST_INTERVAL = 10
# Its records go to the relay alone, and to no log.
progress_log = logging.getLogger("voxmill.progress")
progress_log.propagate = False


@dataclass(frozen=True)
class Message:
    """A line for the terminal or, if it has a `total`, how far a job has got."""

    label: str
    text: str
    explains_failure: bool = False
    done: float = 0
    total: float = 0
    seconds_left: float | None = None


def connect(file: Path) -> None:
    """Let this job speak through that file, if the process that started the job has made it and so is listening."""
    os.environ.pop(RELAY_VARIABLE, None)
    with suppress(OSError), file.open("rb"):
        os.environ[RELAY_VARIABLE] = str(file.absolute())


class RelayHandler(logging.Handler):
    """Sends records to the relay's file. If the disk is full, messages go to standard error."""

    def __init__(self, file: Path, label: str) -> None:
        super().__init__()
        self.file = file
        self.label = label

    def emit(self, record: logging.LogRecord) -> None:
        """Append a record as one line. The file is closed each time, since only then does NFS pass the line on."""
        if getattr(record, "repeats_progress", False):
            return
        explains_failure = record.levelno >= logging.ERROR or getattr(record, "explains_failure", False)
        message = Message(self.label, self.format(record), explains_failure, **getattr(record, "progress", {}))
        try:
            with self.file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(asdict(message)) + "\n")
        except OSError:
            if not message.total:
                print(f"{message.label}: {message.text}", file=sys.stderr)


class RelayReader:
    """Makes a job's file, and reads what is new in it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.position = 0
        # Without the file, the job writes to standard error.
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")

    def read(self) -> list[Message]:
        """Return the messages that have arrived whole since the last call."""
        try:
            with self.file.open("rb") as file:
                file.seek(self.position)
                whole_lines, line_end, _ = file.read().rpartition(b"\n")
        except OSError:
            return []
        self.position += len(whole_lines) + len(line_end)
        messages = []
        for line in whole_lines.splitlines():
            # A job that was killed may have left half a line.
            with suppress(ValueError):
                messages.append(Message(**json.loads(line)))
        return messages


class ProgressMeter:
    """Tells the terminal how far a job has got with one piece of work. It is cheap enough to call at every step."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.first: tuple[float, float] | None = None
        """The time of the first update, and how much was done by then."""
        self.due = 0.0

    def update(self, done: float, text: str) -> None:
        """Note how much is done, with words such as "iteration 3 of 10"."""
        now = time.monotonic()
        if not progress_log.handlers or (now < self.due and done < self.total):
            return
        if not self.first:
            # Work that is over in a moment is not worth showing.
            self.first = (now, done)
            self.due = now + SHORTEST_INTERVAL
            return
        began, done_before = self.first
        seconds = now - began
        self.due = now + min(max(INTERVAL_SHARE * seconds, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        seconds_left = seconds * (self.total - done) / (done - done_before) if done > done_before else None
        progress = {"done": done, "total": self.total, "seconds_left": seconds_left}
        progress_log.info("%s", text, extra={"progress": progress})
