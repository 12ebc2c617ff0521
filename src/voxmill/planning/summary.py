"""A plan in words, for `voxmill check`."""

import math
from collections import Counter

from voxmill.errors import by
from voxmill.planning.grid import describe_voxels
from voxmill.planning.plan import Plan, PlannedDataset
from voxmill.planning.sweep import as_text


def summarise(plan: Plan) -> str:
    datasets = {_describe(dataset): None for run in plan.runs.values() for dataset in run.datasets.values()}
    done = set(plan.done)
    trained = {job.run for job in plan.jobs.values() if job.stage == "train" and job.id in done}
    lines = [f"{plan.settings.name}: results in {plan.paths.experiment}", "", "Datasets", *datasets, "", "Runs"]
    for run in plan.runs.values():
        state = "diverged" if plan.paths.run(run.name).diverged else "trained" if run.name in trained else "to train"
        swept = "".join(f", {name}: {as_text(value)}" for name, value in run.swept.items())
        lines.append(f"  {run.name} ({state}): {run.until} iterations{swept}")
    pending = Counter(plan.jobs[job].stage for job in _pending(plan, done))
    todo = ", ".join(f"{count} {stage}" for stage, count in pending.items()) or "none"
    return "\n".join([*lines, "", *plan.notes, f"Jobs to run: {todo}."])


def _describe(dataset: PlannedDataset) -> str:
    item, shapes = dataset.items[0], sorted({item.region.shape for item in dataset.items}, key=math.prod)
    geometry, channels = item.geometry, item.inputs["raw"].layout.channels
    extent = by(shapes[0]) + f" to {by(shapes[-1])}" * (len(shapes) > 1)
    several = f"{len(dataset.items)} {'videos' if 't' in geometry.axes else 'images'} of "
    lines = [
        f"  {dataset.name} ({dataset.split}): {several * bool(item.name)}{extent} voxels "
        f"({geometry.axes}) of {describe_voxels(geometry)}, "
        f"{channels} channel{'s' * (channels > 1)}"
    ]
    for role, found in item.inputs.items():
        if found.origin and role != "kept":
            facts = [by(found.layout.stored_shape), f"read as {found.layout.stored_axes}"]
            facts += ["grey"] * (set(found.layout.picked or ()) == {0})
            facts += [f"from voxel {list(found.box.start)}"] * (found.box != item.inputs["raw"].box)
            lines.append(f"    {role}: {found} ({', '.join(facts)}){', …' * (len(dataset.items) > 1)}")
    return "\n".join(lines)


def _pending(plan: Plan, done: set[str]) -> list[str]:
    """A shared result that is gone is made again only for a job that needs it."""
    wanted = {job.id for job in plan.jobs.values() if not job.shared and not job.on_request}
    for job in reversed(plan.jobs.values()):
        if job.id in wanted and job.id not in done:
            wanted.update(job.needs)
    return [job for job in plan.jobs if job in wanted and job not in done]
