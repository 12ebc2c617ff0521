"""The ranking as tables, and whether the lead of the best run is more than chance."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from voxmill import files
from voxmill.metrics.scorer import Scores
from voxmill.pipeline.folders import by_iteration
from voxmill.pipeline.sweep import FOLD, as_text, without_repeats
from voxmill.report.ranking import RankedPoint, RankedRun

MOST_NAMED = 3
MOST_ROWS_PRINTED = 30
CONFIDENCE = 0.95
# A score is absent where the data lack its class. That differs from a cell that is empty, as a run has no such score.
ABSENT = "absent"


def has_repeats(groups: list[RankedPoint]) -> bool:
    """Tell whether any point of the sweep was trained with several seeds or folds."""
    return any(len(group.entries) > 1 for group in groups)


def are_comparable(groups: list[RankedPoint]) -> bool:
    """Tell whether all scored runs have the same validation data, and are ranked by the same score."""
    return len({entry.contest for group in groups for entry in group.entries if entry.scores}) < 2


def write_csv(path: Path, groups: list[RankedPoint]) -> None:
    """Write the whole leaderboard: a row for any ensemble and for each run, with all its scores."""
    rows = []
    for group in groups:
        of_point = {}
        if has_repeats(groups):
            interval = confidence_interval(group.values)
            of_point = {group.repeats: len(group.values), "mean": group.mean, "interval": interval}
        entries = [group.ensemble, *group.entries] if group.ensemble else group.entries
        rows += [_run_row(entry, entry.scores) | of_point for entry in entries]
    table = pd.DataFrame(rows, dtype=object).fillna("")
    files.write_csv(path, list(table.columns), table.itertuples(index=False))


def short_table(groups: list[RankedPoint]) -> pd.DataFrame:
    """Return the leaderboard for reading, with text in each cell. The seeds and folds of a point share a row."""
    if has_repeats(groups):
        rows = [_group_row(group) for group in groups]
        if ensemble := groups[0].ensemble:
            rows.insert(0, _ensemble_row(groups[0], ensemble))
    else:
        rows = [_run_row(group.best, group.best.headline("validation", "test")) for group in groups]
    return pd.DataFrame([{name: format_cell(cell) for name, cell in row.items()} for row in rows]).fillna("")


def format_table(table: pd.DataFrame) -> str:
    """Return the first rows of a table of text, in columns that are aligned to the left."""
    rows = [list(table.columns), *table.head(MOST_ROWS_PRINTED).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(table) > MOST_ROWS_PRINTED:
        lines.append(f"and {len(table) - MOST_ROWS_PRINTED} more")
    return "\n".join(lines)


def format_cell(cell: Any) -> str:
    """Return a score or any other value as a table shows it."""
    if cell is None:
        return ABSENT
    return f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def _run_row(entry: RankedRun, scores: Scores) -> dict[str, Any]:
    record = entry.folder.record()
    row = {"run": entry.run.name, **_as_texts(entry.run.swept), **scores}
    if record.state == "trained":
        row |= {"iterations": record.iterations, "best_iteration": record.best_iteration}
    else:
        row |= {"iterations": max(by_iteration(entry.folder.checkpoints, ".pt"), default=""), "best_iteration": ""}
    row |= {"minutes": f"{entry.minutes:.1f}", "state": entry.state}
    if entry.state == "dropped":
        row["rung_score"] = entry.score
    return row


def _group_row(group: RankedPoint) -> dict[str, Any]:
    best = group.best
    row: dict[str, Any] = _as_texts(without_repeats(best.run.swept))
    row[group.repeats] = str(len(group.values))
    all_folds = {entry.run.swept[FOLD] for entry in group.entries if FOLD in entry.run.swept}
    if len(group.values) < (wanted := len(all_folds or group.entries)):
        row[group.repeats] += f" of {wanted}"
    if group.values:
        column = "at its last rung" if best.state == "dropped" else f"validation {best.ranking}"
        row[column] = format_cell(group.mean)
        if (interval := confidence_interval(group.values)) is not None:
            row[column] += f" ± {interval:.3f}"
    for name in best.headline("test"):
        values = [value for entry in group.counted if (value := entry.scores[name]) is not None]
        row[name] = statistics.fmean(values) if values else None
    minutes = statistics.fmean(entry.minutes for entry in group.counted or group.entries)
    state = f"dropped at {max(best.rungs)}" if best.state == "dropped" else best.state
    return row | {"minutes a run": f"{minutes:.1f}", "state": state, "best run": best.run.name}


def _ensemble_row(group: RankedPoint, ensemble: RankedRun) -> dict[str, Any]:
    row: dict[str, Any] = _as_texts(without_repeats(ensemble.run.swept))
    row |= {group.repeats: "together", f"validation {ensemble.ranking}": ensemble.score, **ensemble.headline("test")}
    return row | {"minutes a run": "", "state": "ensemble", "best run": ensemble.run.name}


def _as_texts(swept: dict[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in swept.items()}


def verdict(groups: list[RankedPoint]) -> str:
    """Return a sentence on whether the lead is more than chance, or nothing if there is no contest."""
    rivals = [group for group in groups if group.best.state == "scored" and group.values]
    rivals = [group for group in rivals if not group.has_diverged] or rivals
    rivals = [group for group in rivals if group.best.contest == rivals[0].best.contest]
    if len(rivals) < 2:
        return ""
    leader, second, *_ = rivals
    lead = f"{abs(statistics.fmean(leader.values) - statistics.fmean(second.values)):.2g} over {second.name}"
    if min(len(leader.values), len(second.values)) < 2:
        return (
            f"With one seed, its lead of {lead} cannot be told from chance. "
            "Set `sweep.seeds: 3` to find out whether the difference is real."
        )
    tied = [group.name for group in rivals[1:] if _p_value(leader, group) > 1 - CONFIDENCE]
    if not tied:
        return f"Its lead of {lead} is more than the {leader.repeats} explain."
    names = "; ".join(tied[:MOST_NAMED])
    if len(tied) > MOST_NAMED:
        names += f"; and {len(tied) - MOST_NAMED} more"
    return f"The {leader.repeats} differ too much to tell it apart from {names}. Take the cheapest, or add seeds."


def _p_value(one: RankedPoint, other: RankedPoint) -> float:
    """Return the chance of so large a difference between equally good points.

    Some folds are harder than others for every point, so folds are compared in pairs.
    """
    if not one.by_fold:
        return welch_p_value(one.values, other.values) if len(other.values) > 1 else 1
    return paired_p_value([score - other.by_fold[fold] for fold, score in one.by_fold.items() if fold in other.by_fold])


def paired_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of Student's test of whether the mean of those differences is 0."""
    from scipy import stats

    if len(differences) < 2:
        return 1
    if len(set(differences)) == 1:
        return float(differences[0] == 0)
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return float(2 * stats.t.sf(abs(statistics.fmean(differences)) / standard_error, len(differences) - 1))


def confidence_interval(values: Sequence[float]) -> float | None:
    """Return half the width of the 95% confidence interval of the mean, by Student's t. One value has none."""
    if len(values) < 2:
        return None
    # This import takes a second, and only a sweep with seeds needs it.
    from scipy import stats

    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)) * standard_error


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's test: the chance of so large a difference between equal means."""
    from scipy import stats

    if len(set(first)) == len(set(second)) == 1:
        return float(first[0] == second[0])
    summaries = [(statistics.fmean(values), statistics.stdev(values), len(values)) for values in (first, second)]
    return float(stats.ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=False).pvalue)
