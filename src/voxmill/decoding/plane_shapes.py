"""The perimeters and convex hulls of objects in a plane, in a form that can be put together from blocks."""

import math

import numpy as np

from voxmill.compiled import compiled

# A pixel's share of a perimeter depends on the pixels up to this far from it.
BORDER_REACH = 2
# That share, by how many of a border pixel's straight and diagonal neighbours are on the same border
# (Benkrid and Crookes, 2000).
BORDER_LENGTHS = np.zeros((5, 5))
BORDER_LENGTHS[2:4, 0:3] = 1
BORDER_LENGTHS[0, 2] = BORDER_LENGTHS[1, 3] = math.sqrt(2)
BORDER_LENGTHS[1, 1:3] = (1 + math.sqrt(2)) / 2


@compiled
def perimeters(around: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return what a block adds to the perimeter of each of its ascending ids. `around` has `BORDER_REACH` more."""
    height, width = around.shape
    borders = np.zeros_like(around)
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            own = around[y, x]
            if own != around[y - 1, x] or own != around[y + 1, x] or own != around[y, x - 1] or own != around[y, x + 1]:
                borders[y, x] = own
    lengths = np.zeros(len(ids))
    for y in range(BORDER_REACH, height - BORDER_REACH):
        for x in range(BORDER_REACH, width - BORDER_REACH):
            own = borders[y, x]
            if not own:
                continue
            straight = 0
            diagonal = 0
            for step in (-1, 1):
                straight += int(borders[y + step, x] == own) + int(borders[y, x + step] == own)
                diagonal += int(borders[y + step, x - 1] == own) + int(borders[y + step, x + 1] == own)
            lengths[np.searchsorted(ids, own)] += BORDER_LENGTHS[straight, diagonal]
    return lengths


def row_spans(segments: np.ndarray) -> np.ndarray:
    """Return a line for each run of one id along a row: the id, the row, and the first and last column.

    >>> row_spans(np.array([[0, 7, 7, 3]])).tolist()
    [[7, 0, 1, 2], [3, 0, 3, 3]]
    """
    is_first = np.ones(segments.shape, bool)
    is_first[:, 1:] = segments[:, 1:] != segments[:, :-1]
    starts = np.flatnonzero(is_first)
    rows, firsts = np.divmod(starts, segments.shape[1])
    spans = np.column_stack([segments[rows, firsts], rows, firsts, firsts + np.diff(starts, append=segments.size) - 1])
    return spans[spans[:, 0] != 0]


@compiled
def convex_areas(spans: np.ndarray, count: int) -> np.ndarray:
    """Return the pixels in the convex hull of each of so many objects, from their `row_spans` in the order of the ids.

    The hull is taken around the middles of the pixels' edges. So lengths are counted in half pixels here.
    """
    areas = np.zeros(count)
    stop = 0
    for number in range(count):
        start = stop
        while stop < len(spans) and spans[stop, 0] == spans[start, 0]:
            stop += 1
        top = spans[start:stop, 1].min()
        half_rows = 2 * (spans[start:stop, 1].max() - top) + 3
        # The right side is negated, so that both sides are a least value.
        sides = np.full((2, half_rows), np.inf)
        for line in range(start, stop):
            middle = 2 * (spans[line, 1] - top) + 1
            for side, column in enumerate((2 * spans[line, 2], -2 * spans[line, 3])):
                for step in (-1, 0, 1):
                    sides[side, middle + step] = min(sides[side, middle + step], column - (step == 0))
        left = _lower_hull(sides[0])
        right = _lower_hull(sides[1])
        for middle in range(1, half_rows, 2):
            areas[number] += 1 - math.ceil(left[middle] / 2 - 1e-9) - math.ceil(right[middle] / 2 - 1e-9)
    return areas


@compiled
def _lower_hull(values: np.ndarray) -> np.ndarray:
    """Return the highest convex function that is nowhere above the values. Those between the ends may be infinite."""
    corners = np.empty(len(values), np.int64)
    count = 0
    for place in range(len(values)):
        if values[place] == np.inf:
            continue
        while count >= 2:
            before = corners[count - 2]
            last = corners[count - 1]
            if (values[last] - values[before]) * (place - before) < (values[place] - values[before]) * (last - before):
                break
            count -= 1
        corners[count] = place
        count += 1
    hull = values.copy()
    for corner in range(count - 1):
        start = corners[corner]
        stop = corners[corner + 1]
        for place in range(start + 1, stop):
            hull[place] = values[start] + (values[stop] - values[start]) * (place - start) / (stop - start)
    return hull
