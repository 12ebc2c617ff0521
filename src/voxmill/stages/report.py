"""The leaderboard, the report and the best model."""

from pathlib import Path

from voxmill.errors import UserError
from voxmill.report.best import save_best
from voxmill.report.page import write_report
from voxmill.stages.work import JobContext


def report(context: JobContext) -> list[Path]:
    paths = context.plan.paths
    for name, run in context.plan.runs.items():
        # A run from before the sweep joins it in MLflow.
        if (record := paths.run(name).record()) and run.swept.keys() - record["swept"].keys():
            paths.run(name).update_record(swept=run.swept | record["swept"])
    groups = write_report(context.plan)
    model = save_best(paths, groups)
    # Failing here, when all else is done, keeps every call's exit status true without costing any result.
    if diverged := [name for name in context.plan.runs if paths.run(name).diverged]:
        raise UserError(
            f"{', '.join(diverged)} diverged. All other runs are done, and {paths.report} says more. "
            "Change its settings, or take it out of the sweep."
        )
    if (best := groups[0].best).state == "failed":
        raise UserError(f"no run learnt anything, so there is no model. {best.run.name}: {best.folder.learnt_nothing}")
    return [paths.leaderboard, paths.report, *model]
