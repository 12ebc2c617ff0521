"""`report.html`, one file that needs no other, and `leaderboard.csv`."""

from importlib import resources

import jinja2

from voxmill.delivery import Delivery
from voxmill.files import scratch_path_for, write_text
from voxmill.metrics.scorer import cost
from voxmill.metrics.seeds import confidence_interval
from voxmill.planning.plan import Plan
from voxmill.planning.sweep import as_text
from voxmill.report import leaderboard
from voxmill.report.curves import draw_curves
from voxmill.report.details import details_of, embed
from voxmill.report.effects import draw_effects, find_effects
from voxmill.report.ranking import WITH_SCORES, RankedRun, SeedGroup, in_order, rank

# As many as the curves have colours. The leaderboard has all runs, and each run's folder its pictures.
RUNS_IN_DETAIL = 10
TIMING = {
    "seconds": ("seconds", "{:,.1f}"),
    "seconds_per_batch": ("for a batch", "{:.3g}"),
    "waiting_share": ("waiting for data", "{:.0%}"),
    "voxels_per_second": ("voxels a second", "{:,.0f}"),
    "events_per_second": ("events a second", "{:,.0f}"),
    "peak_memory_mib": ("peak MiB", "{:,.0f}"),
    "peak_gpu_memory_mib": ("on the GPU", "{:,.0f}"),
}


def write_report(plan: Plan) -> list[SeedGroup]:
    groups = rank(plan)
    with scratch_path_for(plan.paths.leaderboard) as draft:
        leaderboard.write_csv(draft, groups)
        Delivery(plan.paths.experiment, "leaderboard").deliver({draft: plan.paths.leaderboard})

    entries, best = in_order(groups), groups[0].best
    # Each point comes before any second seed.
    detailed = [own.entries[n] for n in range(RUNS_IN_DETAIL) for own in groups if own.entries[n:]][:RUNS_IN_DETAIL]
    histories = {entry.run.name: rows for entry in detailed if (rows := entry.folder.history())}
    comparable = leaderboard.are_comparable(groups)
    by_name = {entry.run.name: entry for entry in entries}
    effects = find_effects([by_name[name] for name in plan.runs]) if comparable else []
    first_rung = min((rung for entry in entries for rung in entry.rungs), default=None)
    judged_by = best.first_ranking or best.ranking
    label = f"validation {judged_by}" + f" at iteration {first_rung}" * bool(first_rung)
    template = resources.files("voxmill.report").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"shown": leaderboard.shown, "as_text": as_text}
    page = environment.from_string(template).render(
        name=plan.settings.name,
        data=plan.settings.task.data,
        notes=plan.notes,
        cautions=list(dict.fromkeys(line for entry in entries for line in entry.folder.record().get("cautions", []))),
        leader=groups[0],
        interval=confidence_interval(groups[0].values),
        verdict=leaderboard.verdict(groups),
        entries=entries,
        causes={own.run.name: _cause(plan, own) for own in entries if own.state not in ("scored", "dropped")},
        lower_is_better=cost(best.ranking, 1) > 0,
        comparable=comparable,
        has_seeds=leaderboard.has_seeds(groups),
        table=leaderboard.as_cells(groups),
        effects=effects,
        effect_of=label,
        effects_are_errors=cost(judged_by, 1) > 0,
        effect_picture=embed(draw_effects(effects, label)) if effects else None,
        timing=_timing_table(detailed),
        curves=embed(draw_curves(histories, best.ranking)) if histories else None,
        details=details_of([entry for entry in detailed if entry.state in WITH_SCORES]),
    )
    write_text(plan.paths.report, page)
    return groups


def _cause(plan: Plan, entry: RankedRun) -> str | None:
    if entry.state == "failed":
        return entry.folder.learnt_nothing
    if (record := entry.folder.record()).get("state") in ("diverged", "failed", "interrupted"):
        return record["reason"]
    jobs = (job for job in plan.jobs.values() if job.run == entry.run.name and not plan.paths.marker(job.id).exists())
    return next((f"{job.stage}: {said}" for job in jobs if (said := plan.paths.logged_error(job.id))), None)


def _timing_table(entries: list[RankedRun]) -> list[list[str]]:
    """Header first, or empty."""
    rows = [(entry.run.name, part, found) for entry in entries for part, found in entry.folder.timing().items()]
    columns = {name: column for name, column in TIMING.items() if any(name in found for *_, found in rows)}
    cells = [
        [run, part, *(form.format(found[name]) if name in found else "" for name, (_, form) in columns.items())]
        for run, part, found in rows
    ]
    return [["run", "work", *(title for title, _ in columns.values())], *cells] if rows else []
