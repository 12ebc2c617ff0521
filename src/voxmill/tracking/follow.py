"""The process that keeps MLflow current while a workflow runs: `python -m voxmill.tracking.follow RESULTS NAME`.

It syncs once more and leaves when its standard input closes, so also when the workflow is killed.
"""

import logging
import os
import select
import sys
from pathlib import Path

from voxmill.pipeline.folders import Paths
from voxmill.pipeline.watchdog import collect_garbage_rarely
from voxmill.tracking.store import Store

SECONDS_BETWEEN_SYNCS = 5


def follow(paths: Paths) -> None:
    """Sync an experiment every few seconds, until standard input closes."""
    from voxmill.tracking.sync import Mirror
    from voxmill.tracking.text import describe

    # A failure gets one line here. MLflow would add pages of tracebacks at each try.
    logging.disable()
    # The URI may hold a password, so the workflow gives it in MLflow's own variable.
    mirror = Mirror(Store.at(paths))
    failures = 0
    ending = False
    while True:
        try:
            problems = mirror.sync()[1]
        except Exception as error:
            # Nothing that MLflow or its database can raise is a reason to disturb the training.
            problems = [describe(error)]
        # One failure may be no more than a file that was replaced while it was read.
        failures = failures + 1 if problems else 0
        if problems and (ending or failures == 2):
            print(f"MLflow is behind: {problems[0]}. Nothing is lost: `voxmill sync` catches up.", file=sys.stderr)
        if ending:
            return
        ending = bool(select.select([sys.stdin], [], [], SECONDS_BETWEEN_SYNCS)[0])


if __name__ == "__main__":
    # The jobs come first, also while MLflow is being imported.
    os.nice(10)
    collect_garbage_rarely()
    follow(Paths(Path(sys.argv[1]), sys.argv[2]))
