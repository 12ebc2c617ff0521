"""A plan in words, for `voxmill check`."""

from collections import Counter

from voxmill.errors import by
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
    lines = []
    for item in dataset.items:
        geometry, channels = item.geometry, item.inputs["raw"].layout.length("c")
        lines.append(
            f"  {dataset.name} ({dataset.split}): {by(item.region.shape)} voxels ({geometry.axes}) of "
            f"{by(geometry.voxel_size)} {geometry.unit or '(no unit)'}, {channels} channel{'s' * (channels > 1)}"
        )
        lines += [
            f"    {role}: {found} ({by(found.layout.stored_shape)}, read as {found.layout.stored_axes})"
            for role, found in item.inputs.items()
            if found.file
        ]
    return "\n".join(lines)


def _pending(plan: Plan, done: set[str]) -> list[str]:
    """A shared result that is gone is made again only for a job that needs it."""
    wanted = {job.id for job in plan.jobs.values() if not job.shared}
    for job in reversed(plan.jobs.values()):
        if job.id in wanted and job.id not in done:
            wanted.update(job.needs)
    return [job for job in plan.jobs if job in wanted and job not in done]
