"""`report.html`, one file that needs no other, and `leaderboard.csv`."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from voxmill.files import read_json, write_text
from voxmill.planning.plan import Plan
from voxmill.report import leaderboard
from voxmill.report.curves import draw_curves
from voxmill.runs import by_iteration

# As many as the curves have colours. The leaderboard has all runs, and each run's folder its pictures.
RUNS_IN_DETAIL = 10


def write_report(plan: Plan) -> None:
    entries = leaderboard.rank(plan)
    write_text(plan.paths.leaderboard, leaderboard.as_csv(entries))

    detailed = entries[:RUNS_IN_DETAIL]
    histories = {entry.run.name: rows for entry in detailed if (rows := entry.folder.history())}
    template = resources.files("voxmill.report").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(template).render(
        name=plan.settings.name,
        notes=plan.notes,
        entries=entries,
        table=leaderboard.as_cells(entries),
        curves=_embed(draw_curves(histories)) if histories else None,
        details=[_details(entry) for entry in detailed if entry.state == "scored"],
    )
    write_text(plan.paths.report, page)


def _details(entry: leaderboard.Entry) -> dict[str, Any]:
    folder = entry.folder
    datasets = [dataset for dataset in entry.run.datasets.values() if dataset.split != "train"]
    snapshots = list(by_iteration(folder.pictures, ".png").values())
    return {
        "name": entry.run.name,
        "decoder": read_json(folder.decoder_file)["chosen"],
        "metrics": read_json(folder.metrics_file),
        "overlays": [(dataset, _embed(folder.overlay(dataset.name))) for dataset in datasets],
        "snapshot": _embed(snapshots[-1]) if snapshots else None,
        "config": folder.config_file.read_text(encoding="utf-8"),
    }


def _embed(png: Path | bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png.read_bytes() if isinstance(png, Path) else png).decode()
