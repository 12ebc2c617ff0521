"""Exact squared distances to the nearest of some sites, one axis at a time.

Along x, each voxel lies between two sites of its row. Along y and z, a strip at a time takes the least of
`distance² + (steps·size)²` over the other rows, outwards until no further one can lower it. That vectorises, where a
lower envelope of parabolas does not. A voxel's cost grows with its distance, up to the `limit`.
"""

from collections.abc import Sequence

import numpy as np

from voxmill.compiled import compiled

STRIP = 256


def to_faces(labels: np.ndarray, known: np.ndarray | None, size: Sequence[float], limit: float) -> np.ndarray:
    """Return each voxel's squared distance to the nearest centre of a face between two known voxels that differ.

    The arrays are 3D, `size` is the voxel size, and distances are cut off at `limit`.
    """

    def along_x(axis: int) -> np.ndarray:
        here, there = ((slice(None),) * axis + (span,) for span in (slice(None, -1), slice(1, None)))
        faces = labels[here] != labels[there]
        if known is not None:
            faces &= known[here] & known[there]
        return _scan(np.ascontiguousarray(faces), labels.shape[2], 0.5 * (axis == 2), size[2])

    squared_limit = np.float32(limit) ** 2
    in_section = _spread([(along_x(2), 0), (along_x(1), 0.5)], 1, labels.shape[1], size[1], squared_limit)
    if len(labels) == 1:
        return in_section
    between_sections = _spread([(along_x(0), 0)], 1, labels.shape[1], size[1], squared_limit)
    return _spread([(in_section, 0), (between_sections, 0.5)], 0, len(labels), size[0], squared_limit)


def to_voxels(sites: np.ndarray, size: Sequence[float], limit: float) -> np.ndarray:
    """Return each voxel's squared distance to the nearest true voxel of a 3D mask, cut off at `limit`."""
    squared = _scan(np.ascontiguousarray(sites), sites.shape[2], 0.0, size[2])
    for axis in (1, 0):
        squared = _spread([(squared, 0)], axis, sites.shape[axis], size[axis], np.float32(limit) ** 2)
    return squared


def _spread(
    sources: list[tuple[np.ndarray, float]], axis: int, side: int, size: float, squared_limit: np.float32
) -> np.ndarray:
    """Spread squared distances along one more axis. Each source's rows lie at their index there, plus its shift."""
    shape = list(sources[0][0].shape)
    shape[axis] = side
    result = np.full(shape, squared_limit, np.float32)
    for source, shift in sources:
        if source.size:
            leading = 1 if axis == 0 else shape[0]
            _lower(
                result.reshape(leading, side, -1), source.reshape(leading, source.shape[axis], -1), float(shift), size
            )
    return result


@compiled
def _scan(sites: np.ndarray, width: int, shift: float, size: float) -> np.ndarray:
    """Return the squared distance along x to the nearest site. The sites of a row lie at their index plus `shift`."""
    result = np.empty((*sites.shape[:2], width), np.float32)
    count = sites.shape[2]
    places = np.arange(width).astype(np.float32)
    positions = np.empty(count + 1, np.int64)
    for z in range(sites.shape[0]):
        for y in range(sites.shape[1]):
            site_count = 0
            # Each place is noted, and kept only if it is a site: that needs no branch.
            for site in range(count):
                positions[np.uint64(site_count)] = site
                site_count += sites[z, y, site]
            before = np.float32(-np.inf)
            first = 0
            for number in range(site_count + 1):
                after, last = (
                    (np.float32(np.inf), width)
                    if number == site_count
                    else (np.float32(positions[number] + shift), positions[number] + 1)
                )
                for x in range(np.uint64(first), np.uint64(last)):
                    result[z, y, x] = (min(places[x] - before, after - places[x]) * np.float32(size)) ** 2
                before = after
                first = last
    return result


@compiled
def _lower(result: np.ndarray, source: np.ndarray, shift: float, size: float) -> None:
    """Lower each value of `result` to the least that a row of `source` offers. Both are `(leading, rows, width)`."""
    # Positive floats are in the order of their bits. With those and unsigned indices, the inner loop vectorises well.
    bits = result.view(np.int32)
    rows, width = source.shape[1:]
    lowest = np.empty(rows, np.float32)
    for lead in range(len(result)):
        for start in range(0, width, STRIP):
            columns = range(np.uint64(start), np.uint64(min(start + STRIP, width)))
            for row in range(rows):
                least = np.float32(np.inf).view(np.int32)
                for x in columns:
                    least = min(least, np.float32(source[lead, row, x]).view(np.int32))
                lowest[row] = np.int32(least).view(np.float32)
            for here in range(result.shape[1]):
                worst = np.float32(np.inf)
                for apart in range(0, rows + 1, 2):
                    before = here - apart - int(shift > 0)
                    after = here + apart
                    near = np.float32(((apart + shift) * size) ** 2)
                    far = np.float32(((apart + 1 + shift) * size) ** 2)
                    if near >= worst or (before < 0 and after >= rows):
                        break
                    # A row past one end is replaced by another that is no further.
                    near_before = before if before >= 0 else after
                    near_after = after if after < rows else before
                    far_before = before - 1 if before > 0 else near_before
                    far_after = after + 1 if after + 1 < rows else near_after
                    if (
                        min(lowest[near_before], lowest[near_after], lowest[far_before], lowest[far_after]) + near
                        >= worst
                    ):
                        continue
                    most = np.int32(0)
                    for x in columns:
                        offered = min(
                            min(source[lead, near_before, x], source[lead, near_after, x]) + near,
                            min(source[lead, far_before, x], source[lead, far_after, x]) + far,
                        )
                        bits[lead, here, x] = min(bits[lead, here, x], np.float32(offered).view(np.int32))
                        most = max(most, bits[lead, here, x])
                    worst = np.int32(most).view(np.float32)
