"""The last lines of a call: the leaderboard, the outcome in the report's words, the warnings, and where results are."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from voxmill.pipeline.job_warnings import collect_warnings
from voxmill.pipeline.plan import Plan
from voxmill.report import leaderboard
from voxmill.report.advice import next_steps
from voxmill.report.findings import read_findings
from voxmill.report.outcome import Outcome, describe_outcome
from voxmill.report.ranking import RankedPoint, in_order, rank
from voxmill.terminal.screen import printable

# The report has all of each.
MOST_DATASETS = 5
MOST_FINDINGS = 8
MOST_WARNINGS = 10


def format_summary(plan: Plan, mlflow_command: Sequence[str]) -> str:
    """Return the lines on an experiment's runs as they are now."""
    groups = rank(plan)
    prose = [
        list(_comparison(groups)),
        list(_outcome(describe_outcome(groups[0].model))),
        [f"{step.text} `{step.line}`." for step in next_steps(plan, groups[0]) if step.is_remedy],
        _warnings(plan),
    ]
    paragraphs = [
        [leaderboard.format_table(leaderboard.short_table(groups))],
        *(list(map(_fit_to_terminal, lines)) for lines in prose),
        _places(plan, groups, mlflow_command),
    ]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def format_applied(plan: Plan, command: str) -> str:
    """Return the lines on an experiment that applies a finished model: any scores, and where the results are."""
    (run,) = plan.runs.values()
    folder = plan.paths.run(run.name)
    lines = []
    for name, dataset in read_findings(folder).datasets.items():
        if name in run.datasets:
            lines += [f"On {name}:", *(f"  {finding.text}" for finding in dataset.findings[:MOST_FINDINGS])]
    places = {
        "Segmentations": folder.predictions_folder,
        "Pictures": folder.overlay("any").parent,
        "Scores": folder.metrics_file,
    }
    shown = {name: str(place) for name, place in places.items() if place.exists()}
    if shown:
        shown["To look at them"] = shlex.join([command, "view", str(folder.path)])
    lines += [*_warnings(plan), *(f"{name + ':':16} {place}" for name, place in shown.items())]
    return printable("\n".join(lines) or "There are no results yet.")


def _fit_to_terminal(line: str) -> str:
    """Break a line between words. In a pipe it stays whole, so that a search finds it."""
    if not sys.stdout.isatty():
        return line
    width = shutil.get_terminal_size().columns - 1
    return textwrap.fill(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _warnings(plan: Plan) -> list[str]:
    """Return a line for each warning about a result that is in use."""
    warnings = collect_warnings(plan)
    lines = [f"Warning: {warning}" for warning in warnings[:MOST_WARNINGS]]
    if len(warnings) > MOST_WARNINGS:
        lines.append(f"The report has {len(warnings) - MOST_WARNINGS} more.")
    return lines


def _comparison(groups: list[RankedPoint]) -> Iterator[str]:
    failed = [entry for entry in in_order(groups) if entry.state == "failed"]
    for entry in failed[: leaderboard.MOST_NAMED]:
        yield f"{entry.run.name} learnt nothing: {entry.folder.learnt_nothing}"
    if not leaderboard.are_comparable(groups):
        yield "Not all runs can be compared: each is ranked among those with its validation data and score."
    if verdict := leaderboard.verdict(groups):
        yield f"{groups[0].name} leads. {verdict}"


def _outcome(outcomes: list[Outcome]) -> Iterator[str]:
    for outcome in outcomes[:MOST_DATASETS]:
        yield outcome.headline
        yield from (f"  {finding}" for finding in outcome.findings[:MOST_FINDINGS])
        if len(outcome.findings) > MOST_FINDINGS:
            yield f"  The report has {len(outcome.findings) - MOST_FINDINGS} more."
    yield from dict.fromkeys(f"  {outcome.caveat}" for outcome in outcomes if outcome.caveat)
    if len(outcomes) > MOST_DATASETS:
        yield f"The report has {len(outcomes) - MOST_DATASETS} more datasets."


def _places(plan: Plan, groups: list[RankedPoint], mlflow_command: Sequence[str]) -> list[str]:
    paths = plan.paths
    best = groups[0].model
    places: list[tuple[str, object]] = [("Report", paths.report)]
    if best.state == "scored":
        places.append((plan.modality.what_is_predicted.capitalize(), best.folder.predictions_folder))
        if paths.model.exists():
            places.append(("Model", paths.model))
    if best.state == "scored" and best.folder.review_picture.exists():
        places.append(("Labels to check", best.folder.review_file))
    title = "Ensemble" if best.run.members else "Best run"
    places.append((title, best.folder.path if best.state == "scored" else "none yet"))
    places += [("Kept", f"{folder}, with files that may be your work") for folder in paths.kept_folders()]
    places.append(("MLflow", shlex.join(mlflow_command)))
    width = max(len(name) for name, _ in places) + 1
    return [f"{name + ':':{width}} {place}" for name, place in places]
