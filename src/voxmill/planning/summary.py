"""A plan in words, for `voxmill check`."""

from collections import Counter

from voxmill.planning.events.plan import EventRun
from voxmill.planning.events.summary import describe_events
from voxmill.planning.halving import decided_needs
from voxmill.planning.images.summary import describe_images
from voxmill.planning.plan import Plan
from voxmill.planning.sweep import as_text


def summarise(plan: Plan) -> str:
    described = (
        describe_events(run) if isinstance(run, EventRun) else describe_images(run) for run in plan.runs.values()
    )
    datasets = {dataset: None for own in described for dataset in own}
    done = set(plan.done)
    lines = [f"{plan.settings.name}: results in {plan.paths.experiment}", "", "Datasets", *datasets, "", "Runs"]
    for run in plan.runs.values():
        record = plan.paths.run(run.name).record()
        reached = record.get("iterations", 0)
        is_over = reached >= run.until or (record.get("state") == "trained" and record["reason"])
        state = "trained" if is_over else f"trained to {reached}" if reached else "to train"
        state = "diverged" if record.get("state") == "diverged" else state
        swept = "".join(f", {name}: {as_text(value)}" for name, value in run.swept.items())
        lines.append(f"  {run.name} ({state}): {run.until} iterations{swept}")
    pending = Counter(plan.jobs[job].rule for job in _pending(plan, done))
    todo = ", ".join(f"{count} {stage}" for stage, count in pending.items()) or "none"
    later = ", and then those of the runs that go on" * any(job.id not in done for job in plan.promotions)
    return "\n".join([*lines, "", *plan.notes, f"Jobs to run: {todo}{later}."])


def _pending(plan: Plan, done: set[str]) -> list[str]:
    """A shared result that is gone is made again only for a job that needs it."""
    wanted = {plan.report.id}
    for job in reversed(plan.jobs.values()):
        if job.id in wanted and job.id not in done:
            is_open = job.after and job.after not in done
            wanted.update([job.after] if is_open else decided_needs(job, plan.jobs, plan.paths))
    return [job for job in plan.jobs if job in wanted and job not in done]
