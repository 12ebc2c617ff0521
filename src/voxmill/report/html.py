"""`report.html`, one file that needs no other, and `leaderboard.csv`."""

import base64
import io
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from voxmill.files import read_json, scratch_path_for, write_text
from voxmill.metrics.scorer import Scores, cost
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import by_iteration
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.sweep import as_text
from voxmill.report import leaderboard
from voxmill.report.charts import draw_curves, draw_effects, find_effects
from voxmill.report.ranking import WITH_SCORES, RankedRun, SeedGroup, confidence_interval, in_order, rank
from voxmill.settings import flatten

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

    entries = in_order(groups)
    best = groups[0].best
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


# What the report shows of single runs, with their pictures inside it.


# So that the report can go by mail.
MOST_BYTES = 15_000_000
MOST_SNAPSHOTS = 12
QUALITY = 85
LONGEST_SIDE = 8000


def details_of(entries: list[RankedRun]) -> list[dict[str, Any]]:
    """Of as many as there is room for, and of the first in any case."""
    found = list[dict[str, Any]]()
    size = 0
    for details in map(_details, entries):
        if (size := size + len(str(details))) > MOST_BYTES and found:
            break
        found.append(details)
    return found


def embed(picture: Path | bytes) -> str:
    """Animations and charts stay as they are. Micrographs are far smaller as WebP."""
    if isinstance(picture, bytes):
        return f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    content = io.BytesIO(picture.read_bytes())
    if picture.suffix == ".png":
        image = Image.open(content).convert("RGB")
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(content := io.BytesIO(), "webp", quality=QUALITY)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"


def _details(entry: RankedRun) -> dict[str, Any]:
    folder = entry.folder
    record = entry.folder.record()
    folder.remove_credentials()
    snapshots = list(by_iteration(folder.pictures, ".png").items())
    spread = np.linspace(0, len(snapshots) - 1, min(len(snapshots), MOST_SNAPSHOTS)).round().astype(int)
    results = []
    for dataset in (dataset for dataset in entry.run.datasets.values() if dataset.split != "train"):
        name = dataset.name
        files = {"overlay": folder.overlay(name), "animation": folder.animation(name), "worst": folder.worst(name)}
        events = read_json(file) if (file := folder.worst(name).with_suffix(".json")).exists() else []
        result = {"name": name, "split": dataset.split, "events": events}
        results.append(result | {kind: embed(file) if file.exists() else None for kind, file in files.items()})
    return {
        "name": entry.run.name,
        "reason": record["reason"],
        "decoder": flatten(read_json(folder.decoder_file)["chosen"]),
        "scores": _score_tables(read_json(folder.metrics_file)),
        "results": results,
        "snapshots": {snapshots[number][0]: embed(snapshots[number][1]) for number in spread},
        "derived": record["derived"],
        "config": folder.config_file.read_text(encoding="utf-8"),
    }


def _score_tables(metrics: dict[str, Scores]) -> list[list[list[str]]]:
    """A row for each score and a column for each dataset; with several classes, a table for each dataset."""
    first = next(iter(metrics.values()))
    names = [name.partition("/") for name in first]
    scores = dict.fromkeys(name[0] for name in names)
    classes = dict.fromkeys(name[2] for name in names if name[2])

    if not scores.keys() <= first.keys():
        # Heads have scores of different kinds, and no mean.
        scores = dict.fromkeys(first)
        classes = {}

    def table(corner: str, columns: list[tuple[str, Scores, str]]) -> list[list[str]]:
        rows = ([score, *(leaderboard.shown(found[score + end]) for _, found, end in columns)] for score in scores)
        return [[corner, *(title for title, _, _ in columns)], *rows]

    if len(classes) < 2:
        return [table("", [(dataset, found, "") for dataset, found in metrics.items()])]
    return [
        table(dataset, [("mean", found, ""), *((name, found, f"/{name}") for name in classes)])
        for dataset, found in metrics.items()
    ]
