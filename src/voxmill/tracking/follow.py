"""The process that keeps MLflow current while a workflow runs: `python -m voxmill.tracking.follow PLAN`.

It syncs once more and leaves when its standard input closes, so also when the workflow is killed.
"""

import select
import sys
from pathlib import Path

from voxmill.planning.plan import Plan
from voxmill.tracking.store import Store
from voxmill.tracking.sync import Mirror

SECONDS_BETWEEN_SYNCS = 5


def follow(plan_file: Path) -> None:
    mirror = Mirror(Store.of(Plan.load(plan_file).settings))
    failures = 0
    ending = False
    while True:
        try:
            mirror.sync()
            failures = 0
        except Exception as error:
            # Nothing that MLflow or its database can raise is a reason to disturb the training.
            failures += 1
            if ending or failures == 2:
                print(
                    f"MLflow is behind: {describe(error)}. Nothing is lost: `voxmill sync` catches up.", file=sys.stderr
                )
        if ending:
            return
        ending = bool(select.select([sys.stdin], [], [], SECONDS_BETWEEN_SYNCS)[0])


def describe(error: Exception) -> str:
    return str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
