"""Whether the NIfTI files of one item lie on one another."""

from dataclasses import replace

import numpy as np

from voxmill.errors import UserError
from voxmill.planning.images.headers import Header

# Headers hold 32 bits, and programs round them further.
SAME_DIRECTION, SAME_PLACE_IN_VOXELS = 1e-3, 0.02


def beside_raw(header: Header, raw: Header) -> Header:
    """Return the header of an array beside raw, with raw's very offset if the two differ only by rounding.

    Raises a `UserError` if reading both by their headers could leave one mirrored or turned against the other.
    """
    ours, theirs = header.stored.orientation, raw.stored.orientation
    if not ours and not theirs:
        return header
    if not ours or not theirs:
        raise UserError(
            f"only one of it and {raw} is NIfTI, so their orientations cannot be matched. Save both as NIfTI, "
            "with the same affine."
        )
    sizes = [np.linalg.norm(own.affine[:3, :3], axis=0) for own in (ours, theirs)]
    are_parallel = np.allclose(ours.affine[:3, :3] / sizes[0], theirs.affine[:3, :3] / sizes[1], 0, SAME_DIRECTION)
    start_together = np.allclose(ours.affine[:3, 3], theirs.affine[:3, 3], 0, SAME_PLACE_IN_VOXELS * sizes[1].min())
    if not are_parallel or (ours.code != theirs.code and not start_together):
        raise UserError(
            f"its affine ({ours.code}) does not put it on {raw} ({theirs.code}). If it was drawn on those voxels, "
            "save it with that file's affine. Otherwise resample it to that file."
        )
    if not start_together:
        return header
    offsets = dict(zip(raw.stored.axes or "", raw.stored.offset or ()))
    offset = tuple(offsets[axis] for axis in (header.stored.axes or "")[:3])
    return replace(header, stored=replace(header.stored, offset=offset))
