"""Choosing which outlines of a dataset's files are drawn for each of its roles, and checking that choice."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxmill.errors import UserError
from voxmill.images.dataset_config import CLASS_ROLE
from voxmill.io.formats import format_of
from voxmill.io.outlines import UNCLASSIFIED, Canvas, Outline
from voxmill.io.readers import ArrayLocation
from voxmill.volumes.box import Box
from voxmill.volumes.layout import Layout

# So many of a file's largest outlines are tested for whether they only mark the region that the others lie in.
LARGEST_TESTED = 16
LEAST_ENCLOSED = 2


def choose_class(role: str, locations: Sequence[ArrayLocation]) -> str:
    """Return the class or kind of outlines to draw for a role, given its files in all items. Empty means all.

    The files of a class need not name it again. Some of them may lack it, but not all.
    """
    wanted = locations[0].array
    files = [file for location in locations for file in location.files]
    outlines = {file: format_of(file).reader().read_outlines(file) for file in files}
    every_outline = [outline for of_file in outlines.values() for outline in of_file]
    classes = {outline.class_name for outline in every_outline}
    if not wanted and role.startswith(CLASS_ROLE) and classes - {UNCLASSIFIED}:
        wanted = role.removeprefix(CLASS_ROLE)
    if wanted and not any(outline.is_chosen_by(wanted) for outline in every_outline):
        names = _names(every_outline)
        way_out = f"It has: {', '.join(names)}. Add one to the path, as in {files[0] / names[0]}." if names else ""
        raise UserError(f'no outline in {files[0]} has the class "{wanted}". {way_out or "It is empty."}')
    if role == "labels":
        for file, of_file in outlines.items():
            _check_none_is_a_region(file, [outline for outline in of_file if outline.is_chosen_by(wanted)])
    return wanted


def on_raw(location: ArrayLocation, role: str, class_name: str, raw: Layout) -> ArrayLocation:
    """Return the location of outlines with the image that they are drawn on."""
    canvas = Canvas(raw.axes, raw.shape, as_region=role != "labels")
    return replace(location, array=class_name, canvas=canvas)


def _names(outlines: Sequence[Outline]) -> list[str]:
    """Return the names by which those outlines can be chosen."""
    return sorted({name for outline in outlines for name in (outline.class_name, outline.kind) if name})


def _check_none_is_a_region(file: Path, outlines: Sequence[Outline]) -> None:
    """Refuse an outline that encloses others. It marks where objects were sought, and would be learnt as one."""
    outlines = [outline for outline in outlines if outline.rings]
    corners = np.array([[outline.box.start, outline.box.stop] for outline in outlines])
    for region in sorted(outlines, key=lambda outline: -outline.box.size)[:LARGEST_TESTED]:
        is_within = ((corners[:, 0] > region.box.start) & (corners[:, 1] < region.box.stop)).all(axis=1)
        candidates = [outlines[number] for number in np.flatnonzero(is_within)[:LARGEST_TESTED]]
        enclosed = [outline for outline in candidates if _encloses(region, outline)]
        if len(enclosed) < LEAST_ENCLOSED:
            continue
        names = [name for name in _names(enclosed) if not region.is_chosen_by(name)]
        way_out = "Delete it, or give it a class or a group of its own."
        if names:
            marked = next(name for name in _names([region]) if not enclosed[0].is_chosen_by(name))
            way_out = (
                f"To take only those, write `labels: {file / names[0]}`. If nothing is labelled outside it, "
                f"add `mask: {file / marked}`."
            )
        raise UserError(f'in {file}, the outline "{region.name}" encloses others, so it is no object. {way_out}')


def _encloses(region: Outline, outline: Outline) -> bool:
    if (region.frame, region.section, region.plane) != (outline.frame, outline.section, outline.plane):
        return False
    return bool(region.covers(Box.of((1, 1)).shift(np.floor(outline.rings[0][0]).tolist())).all())
