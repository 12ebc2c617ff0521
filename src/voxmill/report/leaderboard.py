"""The ranking as tables, and what it says in words."""

import statistics
from pathlib import Path
from typing import Any

from voxmill import files
from voxmill.metrics.scorer import Scores
from voxmill.pipeline.folders import by_iteration
from voxmill.pipeline.sweep import apart_from_seed, as_text
from voxmill.report.ranking import CONFIDENCE, RankedRun, SeedGroup, confidence_interval, welch_p_value

NAMED = 3
ROWS_PRINTED = 30


def has_seeds(groups: list[SeedGroup]) -> bool:
    return any(group.entries[1:] for group in groups)


def write_csv(path: Path, groups: list[SeedGroup]) -> None:
    def of_seeds(group: SeedGroup) -> dict[str, Any]:
        return {"seeds": len(group.values), "mean": group.mean, "interval": confidence_interval(group.values)}

    repeats = has_seeds(groups)
    rows = [_row(own, own.scores) | (of_seeds(group) if repeats else {}) for group in groups for own in group.entries]
    files.write_csv(path, *_table(rows))


def as_cells(groups: list[SeedGroup]) -> list[list[str]]:
    """A short table for reading, header first. Seeds share a row."""
    if has_seeds(groups):
        header, rows = _table(list(map(_group_row, groups)))
    else:
        header, rows = _table([_row(group.best, group.best.headline("validation", "test")) for group in groups])
    return [header, *(list(map(shown, row)) for row in rows)]


def as_text_table(table: list[list[str]]) -> str:
    printed = table[: 1 + ROWS_PRINTED]
    left = len(table) - 1 - ROWS_PRINTED
    widths = [max(map(len, column)) for column in zip(*printed)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in printed]
    return "\n".join(lines + [f"and {left} more"] * (left > 0))


def verdict(groups: list[SeedGroup]) -> str:
    """Whether the lead is more than chance. Nothing, without a contest."""
    rivals = [own for own in groups if own.best.state == "scored" and own.values]
    rivals = [own for own in rivals if not own.has_diverged] or rivals
    if len(rivals := [own for own in rivals if own.best.contest == rivals[0].best.contest]) < 2:
        return ""
    leader, second, *_ = rivals
    lead = f"{abs(statistics.fmean(leader.values) - statistics.fmean(second.values)):.2g} over {second.name}"
    if min(len(leader.values), len(second.values)) < 2:
        return f"With one seed, its lead of {lead} cannot be told from chance. Setting sweep.seeds would show."
    tied = [
        own.name
        for own in rivals[1:]
        if not own.values[1:] or welch_p_value(leader.values, own.values) > 1 - CONFIDENCE
    ]
    if not tied:
        return f"Its lead of {lead} is more than the seeds explain."
    named = "; ".join(tied[:NAMED]) + f"; and {len(tied) - NAMED} more" * (len(tied) > NAMED)
    return f"The seeds differ too much to tell it apart from {named}. Take the cheapest, or add seeds."


def are_comparable(groups: list[SeedGroup]) -> bool:
    return len({entry.contest for group in groups for entry in group.entries if entry.scores}) < 2


def shown(cell: Any) -> str:
    return "absent" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def _row(entry: RankedRun, scores: Scores) -> dict[str, Any]:
    record = entry.folder.record()
    lengths = {name: record.get(name, "") for name in ("iterations", "best_iteration")}
    if record.get("state") != "trained":
        lengths = {"iterations": max(by_iteration(entry.folder.checkpoints, ".pt"), default=""), "best_iteration": ""}
    row = {"run": entry.run.name, **_as_texts(entry.run.swept), **scores, **lengths}
    row |= {"minutes": f"{entry.minutes:.1f}", "state": entry.state}
    return row | ({"rung_score": entry.score} if entry.state == "dropped" else {})


def _group_row(group: SeedGroup) -> dict[str, Any]:
    best = group.best
    spread = confidence_interval(group.values)
    row: dict[str, Any] = _as_texts(apart_from_seed(best.run.swept))
    row["seeds"] = f"{len(group.values)}" + f" of {len(group.entries)}" * (len(group.values) < len(group.entries))
    if group.values:
        column = "at its last rung" if best.state == "dropped" else f"validation {best.ranking}"
        row[column] = shown(group.mean) + ("" if spread is None else f" ± {spread:.3f}")
    for name in best.headline("test"):
        values = [value for entry in group.counted if (value := entry.scores[name]) is not None]
        row[name] = statistics.fmean(values) if values else None
    minutes = statistics.fmean(entry.minutes for entry in group.counted or group.entries)
    state = f"dropped at {max(best.rungs)}" if best.state == "dropped" else best.state
    return row | {"minutes a run": f"{minutes:.1f}", "state": state, "best run": best.run.name}


def _as_texts(swept: dict[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in swept.items()}


def _table(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    header = list({name: None for row in rows for name in row})
    return header, [[row.get(name, "") for name in header] for row in rows]
