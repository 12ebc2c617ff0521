"""Signals end a run between two steps, never within one."""

import signal
from types import FrameType
from typing import Any, Self

from voxmill.errors import Interrupted
from voxmill.training.step import Step
from voxmill.training.team import ProcessGroup

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class SignalHandler:
    """Within it, a signal is only noted. As the last observer on every rank, it lets all end at the same step."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.received = group, 0

    def __enter__(self) -> Self:
        # `nohup` asks that SIGHUP be ignored.
        heeded = [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self.before = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def __call__(self, step: Step) -> None:
        lasts, received = zip(*self.group.gather((step.last, self.received)))
        step.last = any(lasts)
        if any(received) and not (step.last or step.next_step_queued):
            raise Interrupted(max(received))

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait for the step.
            signal.signal(number, signal.SIG_DFL)
