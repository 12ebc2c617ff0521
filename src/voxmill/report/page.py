"""`report.html`, one file that needs no other, and `leaderboard.csv`."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from voxmill.files import read_json, write_text
from voxmill.metrics.scorer import Scores, cost
from voxmill.planning.plan import Plan
from voxmill.report import leaderboard
from voxmill.report.curves import draw_curves
from voxmill.runs import by_iteration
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


def write_report(plan: Plan) -> None:
    entries = leaderboard.rank(plan)
    leaderboard.write_csv(plan.paths.leaderboard, entries)

    detailed = entries[:RUNS_IN_DETAIL]
    histories = {entry.run.name: rows for entry in detailed if (rows := entry.folder.history())}
    template = resources.files("voxmill.report").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = leaderboard.shown
    page = environment.from_string(template).render(
        name=plan.settings.name,
        data=plan.settings.task.data,
        notes=plan.notes,
        cautions=list(dict.fromkeys(line for entry in entries for line in entry.folder.record().get("cautions", []))),
        entries=entries,
        lower_is_better=cost(entries[0].ranking, 1) > 0,
        comparable=len({entry.ranking for entry in entries if entry.scores}) < 2,
        table=leaderboard.as_cells(entries),
        timing=_timing_table(detailed),
        curves=_embed(draw_curves(histories)) if histories else None,
        details=[_details(entry) for entry in detailed if entry.state == "scored"],
    )
    write_text(plan.paths.report, page)


def _timing_table(entries: list[leaderboard.Entry]) -> list[list[str]]:
    """Header first, or empty."""
    rows = [(entry.run.name, part, found) for entry in entries for part, found in entry.folder.timing().items()]
    columns = {name: column for name, column in TIMING.items() if any(name in found for *_, found in rows)}
    cells = [
        [run, part, *(form.format(found[name]) if name in found else "" for name, (_, form) in columns.items())]
        for run, part, found in rows
    ]
    return [["run", "work", *(title for title, _ in columns.values())], *cells] if rows else []


def _details(entry: leaderboard.Entry) -> dict[str, Any]:
    folder = entry.folder
    datasets = [dataset for dataset in entry.run.datasets.values() if dataset.split != "train"]
    snapshots = list(by_iteration(folder.pictures, ".png").values())
    return {
        "name": entry.run.name,
        "reason": folder.record()["reason"],
        "decoder": flatten(read_json(folder.decoder_file)["chosen"]),
        "scores": _score_tables(read_json(folder.metrics_file)),
        "overlays": [(d, _embed(file)) for d in datasets if (file := folder.overlay(d.name)).exists()],
        "animations": {d.name: _embed(file, "webp") for d in datasets if (file := folder.animation(d.name)).exists()},
        "snapshot": _embed(snapshots[-1]) if snapshots else None,
        "config": folder.config_file.read_text(encoding="utf-8"),
    }


def _score_tables(metrics: dict[str, Scores]) -> list[list[list[str]]]:
    """A row for each score and a column for each dataset; with several classes, a table for each dataset."""
    first = next(iter(metrics.values()))
    names = [name.partition("/") for name in first]
    scores, classes = dict.fromkeys(name[0] for name in names), dict.fromkeys(name[2] for name in names if name[2])

    if not scores.keys() <= first.keys():
        # Heads have scores of different kinds, and no mean.
        scores, classes = dict.fromkeys(first), {}

    def table(corner: str, columns: list[tuple[str, Scores, str]]) -> list[list[str]]:
        rows = ([score, *(leaderboard.shown(found[score + end]) for _, found, end in columns)] for score in scores)
        return [[corner, *(title for title, _, _ in columns)], *rows]

    if len(classes) < 2:
        return [table("", [(dataset, found, "") for dataset, found in metrics.items()])]
    return [
        table(dataset, [("mean", found, ""), *((name, found, f"/{name}") for name in classes)])
        for dataset, found in metrics.items()
    ]


def _embed(picture: Path | bytes, kind: str = "png") -> str:
    content = picture.read_bytes() if isinstance(picture, Path) else picture
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
