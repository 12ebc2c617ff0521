"""Quasi-random samples from ranges: a scrambled Halton sequence, which leaves fewer gaps than chance does."""

import itertools
from typing import Any

from voxmill.config.dotted import with_values
from voxmill.config.schema import Experiment
from voxmill.config.sweep import Range, Sweep
from voxmill.errors import UserError
from voxmill.planning.keys import digest

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
FINEST, TRIES = 2**20, 8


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
    place, unit = 0.0, 1.0
    for position in itertools.takewhile(lambda position: base**position < FINEST, itertools.count()):
        number, digit = divmod(number, base)
        unit /= base
        place += unit * sorted(range(base), key=lambda own: digest(seed, base, position, own))[digit]
    return place


def _value_at(ends: Range, place: float, whole: bool) -> float:
    """With three digits, or as many more as a narrow range needs."""
    low, high = ends.min, ends.max + whole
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
