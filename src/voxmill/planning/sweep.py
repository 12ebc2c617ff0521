"""A sweep's points, and readable names for them."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from voxmill.config.dotted import value_of, with_values
from voxmill.config.schema import Experiment
from voxmill.errors import UserError, about

MOST_RUNS = 1000
WHOLE_EXPERIMENT = ("name", "results", "tracking", "sweep", "environment", "jobs")


def expand(experiment: Experiment) -> Iterator[tuple[dict[str, Any], Experiment]]:
    """Each point's swept values, as the schema reads them, and its settings."""
    grid = experiment.sweep.grid
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise UserError(f"sweep.grid: it has {count:,} combinations, and the limit is {MOST_RUNS:,}. Split it.")
    for name in grid:
        if name.split(".")[0] in WHOLE_EXPERIMENT:
            raise UserError(f"sweep.grid: {name} belongs to the experiment, not to a run. Take it out.")
    for values in itertools.product(*grid.values()):
        with about("sweep.grid"):
            settings = with_values(experiment, {**dict(zip(grid, values)), "sweep": None})
        yield {name: _as_given(value_of(settings, name), given) for name, given in zip(grid, values)}, settings


def _as_given(value: Any, given: Any) -> Any:
    """A swept section without the defaults that the schema filled in."""
    if not isinstance(value, dict):
        return value
    return {name: _as_given(value.get(name), given[name]) for name in given} if isinstance(given, dict) else given


def as_text(value: Any) -> str:
    """
    >>> as_text([8, 8]), as_text(None), as_text("batch")
    ('[8, 8]', 'none', 'batch')
    """
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def readable_name(swept: dict[str, Any]) -> str:
    """
    >>> readable_name({"training.optimizer.lr": 0.001, "training.patch": [8, 16], "task.lsds": {"sigma": 80.0}})
    'lr-0.001_patch-8x16_lsds-80'
    >>> readable_name({"training.optimizer.lr": 1e12, "loss": {"kind": "code/nets.py:Dice"}})
    'lr-1e12_loss-Dice'
    """

    def slug(value: Any) -> str:
        if isinstance(value, list):
            return "x".join(map(slug, value))
        if isinstance(value, dict):
            return slug(next(iter(value.values()), None))
        if isinstance(value, float):
            return f"{value:g}".replace("+", "")
        # Of a path, the end says most.
        return re.split(r"[:/]", as_text(value))[-1]

    parts = [f"{name.split('.')[-1]}-{slug(value)}"[:28] for name, value in swept.items()]
    return re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join(parts))[:80].strip("._-") or "run"
