"""Training within a cluster's time limit."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from voxmill.allowance import Deadline, requeue
from voxmill.errors import Interrupted
from voxmill.runs import by_iteration
from voxmill.stages.work import JobContext

log = logging.getLogger(__name__)


@contextmanager
def stop_before_time_limit(context: JobContext, minutes: float | None) -> Iterator[None]:
    """At the deadline, training is interrupted as by a signal. If it got anywhere, its job is queued again."""
    if not (deadline := Deadline.find(minutes)):
        yield
        return

    def stop() -> None:
        log.info("its time limit is near")
        os.kill(os.getpid(), signal.SIGUSR1)

    def reached() -> int:
        return max(by_iteration(context.folder.checkpoints, ".pt"), default=0)

    # A signal ends a trainer that is still starting, which has nothing to save.
    timer, before = threading.Timer(deadline.time - time.time(), stop), reached()
    timer.start()
    try:
        yield
    except Interrupted:
        if deadline.has_passed and reached() > before and requeue():
            log.info("it is queued again, to go on from iteration %d", reached())
        raise
    finally:
        timer.cancel()
