"""`report.html`, which is one file with all its pictures inside, and `leaderboard.csv` beside it."""

import base64
import io
import itertools
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from voxmill.files import read_json, scratch_path_for, write_text
from voxmill.metrics.scorer import Scores, cost
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import RunFolder, by_iteration
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.sweep import as_text
from voxmill.report import leaderboard
from voxmill.report.charts import draw_curves, draw_effects, find_effects
from voxmill.report.ranking import WITH_SCORES, RankedRun, SeedGroup, in_order, rank
from voxmill.settings import flatten

# As many as the curves have colours. The leaderboard has all runs, and each run's folder its pictures.
RUNS_IN_DETAIL = 10
# These limits let the report go by mail.
MOST_BYTES = 15_000_000
MOST_SNAPSHOTS = 12
WEBP_QUALITY = 85
# From 0 to 6. The default of 4 takes three times as long, for pictures that are a few per cent smaller.
WEBP_EFFORT = 2
LONGEST_SIDE = 8000
# For each figure of a timing, its column's title and its format.
TIMING_COLUMNS = {
    "seconds": ("seconds", "{:,.1f}"),
    "seconds_per_batch": ("for a batch", "{:.3g}"),
    "waiting_share": ("waiting for data", "{:.0%}"),
    "voxels_per_second": ("voxels a second", "{:,.0f}"),
    "events_per_second": ("events a second", "{:,.0f}"),
    "peak_memory_mib": ("peak MiB", "{:,.0f}"),
    "peak_gpu_memory_mib": ("on the GPU", "{:,.0f}"),
}


def write_report(plan: Plan) -> list[SeedGroup]:
    """Write the leaderboard and the report for the runs as they are now, and return their ranking."""
    groups = rank(plan)
    with scratch_path_for(plan.paths.leaderboard) as draft:
        leaderboard.write_csv(draft, groups)
        Delivery(plan.paths.experiment, "leaderboard").deliver({draft: plan.paths.leaderboard})
    write_text(plan.paths.report, _render(plan, groups))
    return groups


def _render(plan: Plan, groups: list[SeedGroup]) -> str:
    entries = in_order(groups)
    best = groups[0].best
    # Each point comes before any second seed.
    by_seed = itertools.zip_longest(*(group.entries for group in groups))
    detailed = [entry for same_rank in by_seed for entry in same_rank if entry][:RUNS_IN_DETAIL]
    histories = {entry.run.name: entry.folder.history() for entry in detailed}
    histories = {name: history for name, history in histories.items() if not history.empty}

    comparable = leaderboard.are_comparable(groups)
    by_name = {entry.run.name: entry for entry in entries}
    effects = find_effects([by_name[name] for name in plan.runs]) if comparable else []
    effect_score = best.first_ranking or best.ranking
    effect_label = f"validation {effect_score}"
    if rungs := [rung for entry in entries for rung in entry.rungs]:
        effect_label += f" at iteration {min(rungs)}"

    template = resources.files("voxmill.report").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"shown": leaderboard.format_cell, "as_text": as_text}
    return environment.from_string(template).render(
        name=plan.settings.name,
        modality=plan.modality,
        notes=plan.notes,
        cautions=list(dict.fromkeys(line for entry in entries for line in entry.folder.record().cautions)),
        leader=groups[0],
        interval=leaderboard.confidence_interval(groups[0].values),
        verdict=leaderboard.verdict(groups),
        entries=entries,
        causes={entry.run.name: _cause(plan, entry) for entry in entries if entry.state not in ("scored", "dropped")},
        lower_is_better=cost(best.ranking, 1) > 0,
        comparable=comparable,
        has_seeds=leaderboard.has_seeds(groups),
        table=leaderboard.short_table(groups),
        effects=effects,
        effect_of=effect_label,
        effects_are_errors=cost(effect_score, 1) > 0,
        effect_picture=_embed(draw_effects(effects, effect_label)) if effects else None,
        timing=_timing_table(detailed),
        curves=_embed(draw_curves(histories, best.ranking)) if histories else None,
        details=_details_within_limit([entry for entry in detailed if entry.state in WITH_SCORES]),
    )


def _cause(plan: Plan, entry: RankedRun) -> str | None:
    """Return why a run has failed or is unfinished, if its record or the log of one of its jobs says."""
    record = entry.folder.record()
    if entry.state == "failed":
        return record.learnt_nothing
    if record.state in ("diverged", "failed", "interrupted"):
        return record.reason
    for job in plan.jobs.values():
        is_pending = job.run == entry.run.name and not plan.paths.marker(job.id).exists()
        if is_pending and (error := plan.paths.logged_error(job.id)):
            return f"{job.stage}: {error}"
    return None


def _timing_table(entries: list[RankedRun]) -> pd.DataFrame:
    rows = [
        {"run": entry.run.name, "work": work, **figures}
        for entry in entries
        for work, figures in entry.folder.timing().items()
    ]
    figures = pd.DataFrame(rows)
    table = figures.filter(["run", "work"])
    for name, (title, form) in TIMING_COLUMNS.items():
        if name in figures:
            table[title] = figures[name].map(form.format, na_action="ignore")
    return table.fillna("")


def _details_within_limit(entries: list[RankedRun]) -> list[dict[str, Any]]:
    """Return the details of as many runs as there is room for, and of the first in any case."""
    shown: list[dict[str, Any]] = []
    size = 0
    for details in map(_details, entries):
        size += len(str(details))
        if shown and size > MOST_BYTES:
            break
        shown.append(details)
    return shown


def _details(entry: RankedRun) -> dict[str, Any]:
    folder = entry.folder
    record = folder.record()
    folder.remove_credentials()
    snapshots = list(by_iteration(folder.pictures, ".png").items())
    spread = np.linspace(0, len(snapshots) - 1, min(len(snapshots), MOST_SNAPSHOTS)).round().astype(int)
    evaluated = [dataset for dataset in entry.run.datasets.values() if dataset.split != "train"]
    return {
        "name": entry.run.name,
        "reason": record.reason,
        "decoder": flatten(read_json(folder.decoder_file)["chosen"]),
        "scores": _score_tables(read_json(folder.metrics_file)),
        "results": [
            {"name": dataset.name, "split": dataset.split} | _pictures(folder, dataset.name) for dataset in evaluated
        ],
        "snapshots": {snapshots[number][0]: _embed(snapshots[number][1]) for number in spread},
        "derived": record.derived,
        "config": folder.config_file.read_text(encoding="utf-8"),
    }


def _pictures(folder: RunFolder, dataset: str) -> dict[str, Any]:
    """Return the pictures of a dataset's results, and the table of its worst cases if it has one."""
    files = {"overlay": folder.overlay(dataset), "animation": folder.animation(dataset), "worst": folder.worst(dataset)}
    pictures = {kind: _embed(file) if file.exists() else None for kind, file in files.items()}
    rows_file = folder.worst(dataset).with_suffix(".json")
    rows = read_json(rows_file) if rows_file.exists() else []
    return pictures | {"worst_rows": pd.DataFrame(rows, columns=["file", "row", "truth and prediction"])}


def _score_tables(metrics: dict[str, Scores]) -> list[pd.DataFrame]:
    """Return a table with a row for each score and a column for each dataset; with several classes, one a dataset."""
    cells = pd.DataFrame(metrics, dtype=object).map(
        lambda cell: leaderboard.format_cell(None if pd.isna(cell) else cell)
    )
    names = [name.partition("/") for name in cells.index]
    scores = list(dict.fromkeys(score for score, _, _ in names))
    classes = list(dict.fromkeys(class_name for _, _, class_name in names if class_name))
    if not set(scores) <= set(cells.index):
        # Heads have scores of different kinds, and no mean.
        return [cells.reset_index(names=" ")]
    if len(classes) < 2:
        return [cells.loc[scores].reset_index(names=" ")]
    suffixes = ["", *(f"/{name}" for name in classes)]
    tables = []
    for dataset, column in cells.items():
        rows = [[score, *(column[score + suffix] for suffix in suffixes)] for score in scores]
        tables.append(pd.DataFrame(rows, columns=[dataset, "mean", *classes]))
    return tables


def _embed(picture: Path | bytes) -> str:
    """Return a picture as a data URL. Animations and charts stay as they are; micrographs are far smaller as WebP."""
    if isinstance(picture, bytes):
        return f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    content = io.BytesIO(picture.read_bytes())
    if picture.suffix == ".png":
        image = Image.open(content).convert("RGB")
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        content = io.BytesIO()
        image.save(content, "webp", quality=WEBP_QUALITY, method=WEBP_EFFORT)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
