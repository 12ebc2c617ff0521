"""Where a job's messages go, and how an error reaches the user."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxmill.errors import Interrupted, UserError

log = logging.getLogger("voxmill")


def log_to(files: list[Path], label: str, level: str = "info", rank: int = 0) -> None:
    """The terminal gets messages from `level` up. The files get all of rank 0's, and the others' from `level` up."""
    mark = f"[rank {rank}] " if rank else ""
    terminal = logging.StreamHandler()
    terminal.setFormatter(logging.Formatter(f"%(label)s: {mark}%(message)s", defaults={"label": label}))
    terminal.setLevel(level.upper())
    for handler in log.handlers:
        handler.close()
    log.handlers, log.propagate = [terminal], False
    log.setLevel(level.upper() if rank else logging.DEBUG)
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        log.addHandler(everything := logging.FileHandler(file, encoding="utf-8"))
        everything.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {mark}%(message)s"))
    # On a full disk, each line would otherwise print a traceback.
    logging.raiseExceptions = False


def describe_error(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return f"stopped by {signal.Signals(error.number).name}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


@contextmanager
def exit_on_error(log_file: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        log.error("%s", describe_error(error))
        log.debug("It was raised here:", exc_info=True)
        sys.exit(1)
    except (Interrupted, KeyboardInterrupt) as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        log.info("%s. The same snakemake command carries on.", describe_error(stop))
        sys.exit(128 + stop.number)
    except Exception:
        log.exception("This is a fault in voxmill. Please report it, with %s.", log_file)
        sys.exit(1)
