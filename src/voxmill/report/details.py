"""What the report shows of single runs, with their pictures inside it."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from voxmill.files import read_json
from voxmill.metrics.scorer import Scores
from voxmill.report import leaderboard
from voxmill.report.ranking import RankedRun
from voxmill.runs import by_iteration
from voxmill.settings import flatten

# So that the report can go by mail.
MOST_BYTES, MOST_SNAPSHOTS, QUALITY, LONGEST_SIDE = 15_000_000, 12, 85, 8000


def details_of(entries: list[RankedRun]) -> list[dict[str, Any]]:
    """Of as many as there is room for, and of the first in any case."""
    found, size = list[dict[str, Any]](), 0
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
    folder, record = entry.folder, entry.folder.record()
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
