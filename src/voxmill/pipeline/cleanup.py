"""Shared results that no experiment in a results folder uses any more."""

import json
from pathlib import Path

from voxmill.files import remove_atomically
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.plan import Plan

# All that jobs make there, and nothing that a user may have put beside it.
KEY = "[0-9a-f]" * 16
MADE = (
    "data/{}*-{}.zarr",
    "data/{}*-{}.json",
    "data/{}*-{}.npz",
    "data/{}toy-{}.h5",
    "data/sums/{}{}.npz",
    "targets/{}{}.zarr",
)
STARTS = ("", ".unfinished-", ".partial-*-")


def experiments(root: Path) -> list[Paths]:
    return [Paths(root, state.parent.name) for state in sorted(root.glob("*/.state"))]


def find_unused(plan: Plan) -> list[Path]:
    """Return the shared results that nothing uses, and that nobody has edited or added to.

    An experiment uses what the last call of Snakemake on it planned, and this one also what its config needs now.
    """
    used = {job.shared.name for job in plan.jobs.values() if job.shared}
    for file in (file for paths in experiments(plan.paths.root) for file in paths.stored_plans()):
        with file.open("rb") as lines:
            used |= {Path(job["shared"]).name for job in json.loads(next(lines))["jobs"].values() if job["shared"]}
    found = {path for form in MADE for start in STARTS for path in plan.paths.root.glob(form.format(start, KEY))}
    unused = (path for path in found if not path.name.endswith(tuple(used)))
    return sorted(path for path in unused if Delivery(path.parent, path.name).is_unchanged())


def remove_unused(path: Path) -> None:
    remove_atomically(path)
    Delivery(path.parent, path.name).withdraw()


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
