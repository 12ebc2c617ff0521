"""Expanding a sweep into the settings of its runs, and making readable names for those.

Ranges are sampled quasi-randomly, by a scrambled Halton sequence, which leaves fewer gaps than chance does.
"""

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
FOLD = "fold"
ENSEMBLE = "ensemble"
# The base of the Halton sequence for each range.
PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
# A Halton number has enough digits to tell this many places apart.
FINEST = 2**20
# The most draws for each wanted sample, since rounding can make two draws the same.
TRIES = 8


class Fold(NamedTuple):
    """The fold that a run validates on, counted from 1, and the number of folds."""

    number: int
    total: int


class SweepPoint(NamedTuple):
    """One run of a sweep: its settings, and how they differ from the experiment's."""

    settings: Experiment
    swept: dict[str, Any]
    """The name of its variant, and the other swept values as the schema reads them."""
    changed: dict[str, Any]
    """The swept values, with the variant's values in place of its name."""
    fold: Fold | None = None


def expand_sweep(experiment: Experiment) -> Iterator[SweepPoint]:
    """Yield a point for each combination of a variant, a place on the grid, a sample, a seed and a fold."""
    sweep = experiment.sweep
    plain = with_values(experiment, {"sweep": None})
    sample_count = sweep.samples if sweep.ranges else 0
    counts = [len(sweep.variants), *map(len, sweep.grid.values()), sample_count, sweep.seeds, sweep.folds]
    count = math.prod(filter(None, counts))
    if count > MOST_RUNS:
        raise UserError(f"it has {count:,} combinations, and the limit is {MOST_RUNS:,}. Split it.", key="sweep")
    known = flatten(as_data(plain))
    for name in {*sweep.grid, *sweep.ranges}:
        ending = f".{name}".replace(".learning_rate", ".lr")
        meant = [key for key in known if key.endswith(ending)]
        if meant and name.split(".")[0] not in type(plain).model_fields:
            raise UserError(f"{name} is no setting. Give its whole dotted key: {' or '.join(meant)}.", key="sweep")
    grid = [dict(zip(sweep.grid, values)) for values in itertools.product(*sweep.grid.values())]
    for variant, changes in (sweep.variants or {"": {}}).items():
        with error_prefix(key=f"sweep.variants.{variant}"):
            base = with_variant(plain, changes)
        of_variant = {name: get_setting(base, name) for name in flatten(changes)}
        within = f", in the variant {variant}" if variant else ""
        with error_prefix(key=f"sweep.grid{within}"):
            first = with_values(base, grid[0])
        with error_prefix(key=f"sweep.ranges{within}"):
            samples = sample_ranges(sweep, first)
        seeds = [{SEED: base.training.seed + number} for number in range(sweep.seeds or 0)] or [{}]
        for on_grid, sample, seed in itertools.product(grid, samples, seeds):
            given = on_grid | sample | seed
            section = "sweep" if sample else "sweep.grid"
            with error_prefix(key=f"{section}{within}"):
                settings = with_values(base, given)
            values = {name: _as_given(get_setting(settings, name), value) for name, value in given.items()}
            point = SweepPoint(settings, ({VARIANT: variant} if variant else {}) | values, of_variant | values)
            yield from _with_folds(point, sweep.folds)


def _with_folds(point: SweepPoint, folds: int | None) -> list[SweepPoint]:
    if not folds:
        return [point]
    return [
        point._replace(swept=point.swept | {FOLD: number}, fold=Fold(number, folds)) for number in range(1, folds + 1)
    ]


def without_repeats(swept: dict[str, Any]) -> dict[str, Any]:
    """Return the swept values that the runs of a point have in common: all but the seed and the fold."""
    return {name: value for name, value in swept.items() if name not in (SEED, FOLD, ENSEMBLE)}


def point_of(swept: dict[str, Any]) -> str:
    """Return a text that is the same for all runs that differ only in their seed and fold, and for their ensemble."""
    return as_text(without_repeats(swept))


def _as_given(value: Any, given: Any) -> Any:
    """Return a swept section without the defaults that the schema filled in."""
    if not isinstance(value, dict):
        return value
    return {name: _as_given(value.get(name), given[name]) for name in given} if isinstance(given, dict) else given


def as_text(value: Any) -> str:
    """Return a swept value as text.

    >>> as_text([8, 8]), as_text(None), as_text("batch")
    ('[8, 8]', 'none', 'batch')
    """
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def readable_name(swept: dict[str, Any]) -> str:
    """Return a short name for a run's folder, made of its swept values.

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


def sample_ranges(sweep: Sweep, settings: Experiment) -> list[dict[str, Any]]:
    """Return `sweep.samples` different samples of the ranges, each as values by dotted key."""
    if not sweep.ranges:
        return [{}]
    whole = {name: _is_whole(settings, name, ends) for name, ends in sweep.ranges.items()}
    samples: dict[tuple, None] = {}
    for number in range(TRIES * sweep.samples):
        places = (halton(number, base, sweep.sample_seed) for base in PRIMES)
        sample = tuple(_value_at(sweep.ranges[name], place, whole[name]) for name, place in zip(whole, places))
        samples[sample] = None
        if len(samples) == sweep.samples:
            return [dict(zip(whole, values)) for values in samples]
    raise UserError(f"they hold only {len(samples)} different samples. Lower sweep.samples, or use `grid`.")


def halton(number: int, base: int, seed: int) -> float:
    """Return the element `number` of a scrambled Halton sequence, from 0 to 1.

    Each digit has a permutation of its own, so any `base**k` elements in a row fall into as many equal parts, one each.
    """
    place = 0.0
    unit = 1.0
    for position in itertools.takewhile(lambda position: base**position < FINEST, itertools.count()):
        number, digit = divmod(number, base)
        unit /= base
        permutation = sorted(range(base), key=lambda value: digest(seed, base, position, value))
        place += unit * permutation[digit]
    return place


def _value_at(ends: Range, place: float, whole: bool) -> float:
    """Return the value at `place`, from 0 to 1, within a range.

    Unless it is whole, it is rounded to three digits, or to as many more as a narrow range needs.
    """
    low = ends.min
    high = ends.max + int(whole)
    value = low * (high / low) ** place if ends.log else low + place * (high - low)
    digits = 2 + len(str(int(max(abs(low), abs(high)) / (high - low))))
    if whole:
        return min(int(value // 1), int(ends.max))
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _is_whole(settings: Experiment, name: str, ends: Range) -> bool:
    """Return whether a range is of whole numbers.

    Unless the range says so itself, the schema tells, by refusing a fraction between the ends.
    """
    for end in (ends.min, ends.max):
        with_values(settings, {name: end})
    if ends.whole is None:
        try:
            with_values(settings, {name: ends.min + min(ends.max - ends.min, 1) / 2})
        except UserError:
            return True
    return bool(ends.whole)
