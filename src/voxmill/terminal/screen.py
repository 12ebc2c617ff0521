"""Where progress is shown: as bars on a terminal, and as an occasional line in a pipe or a file."""

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol, TextIO

from tqdm import tqdm

# In a pipe, work that goes on gets a line at intervals of this share of its time so far, within those bounds.
INTERVAL_SHARE = 1 / 4
SHORTEST_INTERVAL = 15
LONGEST_INTERVAL = 1800
BAR_FORMAT = "{percentage:3.0f}% |{bar:10}| {desc}"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Activity(NamedTuple):
    """Work that is going on."""

    text: str
    share_done: float


class Screen(Protocol):
    """Shows lines that stay, and below them the work that is going on."""

    def say(self, text: str) -> None:
        """Show a line that stays."""

    def show(self, activities: Mapping[str, Activity]) -> None:
        """Show the work that is going on now, by keys that stay the same for as long as it lasts."""


def open_screen(stream: TextIO) -> Screen:
    """Return the screen that suits a stream."""
    can_redraw = stream.isatty() and os.environ.get("TERM") != "dumb" and all(os.get_terminal_size(stream.fileno()))
    return BarScreen(stream) if can_redraw else LineScreen(stream)


def printable(text: str) -> str:
    r"""Return text in which control characters are spelt out, so that a file's name cannot command the terminal.

    >>> print(printable("cells\x1b[2J.tif"))
    cells\x1b[2J.tif
    """
    return CONTROL_CHARACTERS.sub(lambda character: repr(character[0])[1:-1], text)


def format_duration(seconds: float) -> str:
    """Return a duration as exactly as anybody who waits would want it.

    >>> [format_duration(seconds) for seconds in (0.2, 59, 150, 7260)]
    ['1 s', '59 s', '2 min 30 s', '2 h 1 min']
    """
    minutes, seconds = divmod(max(round(seconds), 1), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


class BarScreen:
    """A terminal, on which each activity is a bar that goes away when it ends."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.bars: list[tqdm] = []
        # By default tqdm also takes a lock between processes, which a killed call would leak.
        tqdm.set_lock(threading.RLock())

    def say(self, text: str) -> None:
        """Write a line above the bars."""
        tqdm.write(printable(text), file=self.stream)

    def show(self, activities: Mapping[str, Activity]) -> None:
        """Draw a bar for each activity, with no gaps between them."""
        while len(self.bars) > len(activities):
            self.bars.pop().close()
        while len(self.bars) < len(activities):
            self.bars.append(tqdm(total=1, file=self.stream, leave=False, dynamic_ncols=True, bar_format=BAR_FORMAT))
        for bar, activity in zip(self.bars, activities.values()):
            bar.n = min(activity.share_done, 1)
            bar.set_description_str(printable(activity.text).replace("\n", " "))


class LineScreen:
    """A pipe or a file. An activity gets a line only once it has lasted, and ever more rarely."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.began: dict[str, float] = {}
        self.shown: dict[str, float] = {}

    def say(self, text: str) -> None:
        """Write a line."""
        # A log file on a full disk must not keep the jobs' results from being reported.
        with suppress(OSError):
            print(printable(text), file=self.stream, flush=True)

    def show(self, activities: Mapping[str, Activity]) -> None:
        """Write a line for each activity that is due for one."""
        now = time.monotonic()
        self.began = {key: self.began.get(key, now) for key in activities}
        self.shown = {key: self.shown.get(key, now) for key in activities}
        for key, activity in activities.items():
            interval = min(max(INTERVAL_SHARE * (now - self.began[key]), SHORTEST_INTERVAL), LONGEST_INTERVAL)
            if now - self.shown[key] >= interval:
                self.say(activity.text)
                self.shown[key] = now
