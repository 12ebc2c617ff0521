"""Finding and removing the shared results that no experiment in a results folder uses any more."""

import json
from pathlib import Path

from voxmill.files import remove_atomically
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.plan import Plan

KEY = "[0-9a-f]" * 16
# Patterns for all shared results that jobs make, and for nothing that a user may have put beside them.
# Each is filled in with one of `STARTS`, and with `KEY`.
MADE = (
    "data/{}*-{}.zarr",
    "data/{}*-{}.json",
    "data/{}*-{}.npz",
    "data/{}toy-{}.h5",
    "data/sums/{}{}.npz",
    "targets/{}{}.zarr",
)
# How the name of a finished, an unfinished and a partly written result starts.
STARTS = ("", ".unfinished-", ".partial-*-")


def experiments(root: Path) -> list[Paths]:
    """Return the paths of each experiment in a results folder."""
    return [Paths(root, state.parent.name) for state in sorted(root.glob("*/.state"))]


def find_unused(plan: Plan) -> list[Path]:
    """Return the shared results that nothing uses, and that nobody has edited or added to.

    An experiment uses what the last call of Snakemake on it planned, and this one also what its config needs now.
    """
    used = {job.shared.name for job in plan.jobs.values() if job.shared}
    for paths in experiments(plan.paths.root):
        for file in paths.stored_plans():
            with file.open("rb") as lines:
                jobs = json.loads(next(lines))["jobs"]
            used |= {Path(job["shared"]).name for job in jobs.values() if job["shared"]}
    patterns = [form.format(start, KEY) for form in MADE for start in STARTS]
    results = {path for pattern in patterns for path in plan.paths.root.glob(pattern)}
    unused = (path for path in results if not path.name.endswith(tuple(used)))
    return sorted(path for path in unused if Delivery(path.parent, path.name).is_unchanged())


def remove_unused(path: Path) -> None:
    """Remove a shared result and its inventory."""
    remove_atomically(path)
    Delivery(path.parent, path.name).withdraw()


def size_of(path: Path) -> int:
    """Return the bytes in a file, or in all files below a folder."""
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
