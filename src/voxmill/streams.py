"""Standard output and error that outlive their reader, as when `snakemake | tee` is told to stop."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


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


def _discarding_if_closed(method: Callable[..., Any], descriptor: int) -> Callable[..., Any]:
    def attempt(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)
            return method(*arguments)

    return attempt
