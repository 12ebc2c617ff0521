"""A sweep's points, and readable names for them."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxmill.config.experiment import MOST_RUNS, SEED, Experiment, Range, Sweep
from voxmill.config.validation import as_data, get_setting, with_values, with_variant
from voxmill.errors import UserError, error_prefix
from voxmill.pipeline.hashing import digest
from voxmill.settings import flatten

VARIANT = "variant"


class SweepPoint(NamedTuple):
    settings: Experiment
    swept: dict[str, Any]
    """Its variant's name, and the other values as the schema reads them."""
    changed: dict[str, Any]
    """With the variant's values in place of its name."""


def expand_sweep(experiment: Experiment) -> Iterator[SweepPoint]:
    sweep = experiment.sweep
    plain = with_values(experiment, {"sweep": None})
    counts = [len(sweep.variants), *map(len, sweep.grid.values()), sweep.samples * bool(sweep.ranges), sweep.seeds]
    if (count := math.prod(filter(None, counts))) > MOST_RUNS:
        raise UserError(f"it has {count:,} combinations, and the limit is {MOST_RUNS:,}. Split it.", key="sweep")
    known = flatten(as_data(plain))
    for name in {*sweep.grid, *sweep.ranges}:
        ending = f".{name}".replace(".learning_rate", ".lr")
        if name.split(".")[0] not in type(plain).model_fields and (meant := [n for n in known if n.endswith(ending)]):
            raise UserError(f"{name} is no setting. Give its whole dotted key: {' or '.join(meant)}.", key="sweep")
    grid = [dict(zip(sweep.grid, values)) for values in itertools.product(*sweep.grid.values())]
    for variant, changes in (sweep.variants or {"": {}}).items():
        with error_prefix(key=f"sweep.variants.{variant}"):
            base = with_variant(plain, changes)
        of_variant = {name: get_setting(base, name) for name in flatten(changes)}
        within = f", in the variant {variant}" * bool(variant)
        with error_prefix(key=f"sweep.grid{within}"):
            first = with_values(base, grid[0])
        with error_prefix(key=f"sweep.ranges{within}"):
            samples = sample_ranges(sweep, first)
        seeds = [{SEED: base.training.seed + number} for number in range(sweep.seeds or 0)] or [{}]
        for on_grid, sample, seed in itertools.product(grid, samples, seeds):
            with error_prefix(("sweep" if sample else "sweep.grid") + within):
                settings = with_values(base, given := on_grid | sample | seed)
            values = {name: _as_given(get_setting(settings, name), value) for name, value in given.items()}
            yield SweepPoint(settings, ({VARIANT: variant} if variant else {}) | values, of_variant | values)


def apart_from_seed(swept: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in swept.items() if name != SEED}


def point_of(swept: dict[str, Any]) -> str:
    """The same for all runs that differ only in their seed."""
    return as_text(apart_from_seed(swept))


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

    parts = [f"{name.split('.')[-1]}-{slug(value)}".removeprefix(f"{VARIANT}-")[:28] for name, value in swept.items()]
    return re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join(parts))[:80].strip("._-") or "run"


# Quasi-random samples from ranges: a scrambled Halton sequence, which leaves fewer gaps than chance does.


PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
FINEST = 2**20
TRIES = 8


def sample_ranges(sweep: Sweep, settings: Experiment) -> list[dict[str, Any]]:
    """No two are the same."""
    if not sweep.ranges:
        return [{}]
    whole = {name: _is_whole(settings, name, own) for name, own in sweep.ranges.items()}
    found: dict[tuple, None] = {}
    for number in range(TRIES * sweep.samples):
        places = (halton(number, base, sweep.sample_seed) for base in PRIMES)
        found[tuple(_value_at(sweep.ranges[name], place, whole[name]) for name, place in zip(whole, places))] = None
        if len(found) == sweep.samples:
            return [dict(zip(whole, values)) for values in found]
    raise UserError(f"they hold only {len(found)} different samples. Lower sweep.samples, or use `grid`.")


def halton(number: int, base: int, seed: int) -> float:
    """From 0 to 1. Each digit has a permutation of its own, so any `base**k` in a row fall one into each such part."""
    place = 0.0
    unit = 1.0
    for position in itertools.takewhile(lambda position: base**position < FINEST, itertools.count()):
        number, digit = divmod(number, base)
        unit /= base
        place += unit * sorted(range(base), key=lambda own: digest(seed, base, position, own))[digit]
    return place


def _value_at(ends: Range, place: float, whole: bool) -> float:
    """With three digits, or as many more as a narrow range needs."""
    low = ends.min
    high = ends.max + whole
    value = low * (high / low) ** place if ends.log else low + place * (high - low)
    digits = 2 + len(str(int(max(abs(low), abs(high)) / (high - low))))
    return min(int(value // 1), int(ends.max)) if whole else min(max(float(f"{value:.{digits}g}"), low), high)


def _is_whole(settings: Experiment, name: str, ends: Range) -> bool:
    """The schema says, by refusing a number between the ends."""
    for end in (ends.min, ends.max):
        with_values(settings, {name: end})
    if ends.whole is None:
        try:
            with_values(settings, {name: ends.min + min(ends.max - ends.min, 1) / 2})
        except UserError:
            return True
    return bool(ends.whole)
