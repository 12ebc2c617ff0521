"""What `configure` has found, for the user and for later jobs."""

import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from voxmill.config.dotted import get_setting
from voxmill.config.schema import Experiment
from voxmill.files import write_json
from voxmill.planning.plan import Plan
from voxmill.settings import Derived
from voxmill.stages.work import FORMAT, JobContext, read_versioned

log = logging.getLogger(__name__)


def write_configuration(
    context: JobContext, result: Path, derived: dict[str, Derived], said: list[str], **facts: Any
) -> None:
    """`said` are the findings that are no settings."""
    found = {"format": FORMAT, **facts, "said": said, "derived": {name: own._asdict() for name, own in derived.items()}}
    log.debug("\n".join(_lines(found, context.run.settings)))
    write_json(result, found)


def explain(plan: Plan) -> str:
    """Once for all runs that were configured alike."""
    alike: dict[str, list[str]] = {}
    for run in plan.runs.values():
        lines = _lines(read_versioned(plan.paths.configuration(run.configuration)), run.settings)
        alike.setdefault("\n  ".join(lines), []).append(run.name)
    return "\n".join(
        f"{first}{f' and {len(others)} more' * bool(others)}:\n  {text}" for text, (first, *others) in alike.items()
    )


def _lines(configuration: dict[str, Any], settings: Experiment) -> Iterator[str]:
    for name, found in configuration["derived"].items():
        if get_setting(settings, name) is None:
            yield f"{name} is {json.dumps(found['value'])}: {found['reason']}."
    yield from configuration["said"]


if __name__ == "__main__":
    print(explain(Plan.load(Path(sys.argv[1]))))
