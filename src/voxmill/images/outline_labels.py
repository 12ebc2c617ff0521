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
from voxmill.volumes.box import halve_to_fit
from voxmill.volumes.layout import Layout

# So many of a file's largest outlines are tested for whether they only mark the region that others lie in.
LARGEST_TESTED = 16
# An outline is enclosed if this share of it lies within another, whose box is at least so many times as large.
ENCLOSED_SHARE = 0.9
ENCLOSING_FACTOR = 4
PIXELS_COMPARED = 2**20


def choose_class(role: str, locations: Sequence[ArrayLocation]) -> str:
    """Return the class or kind of outlines to draw for a role, given its files in all items. Empty means all.

    The files of a class need not name it again. Some of them may lack it, but not all.
    """
    wanted = locations[0].array
    files = [file for location in locations for file in location.files]
    outlines = {file: format_of(file).reader().read_outlines(file) for file in files}
    every_outline = [outline for of_file in outlines.values() for outline in of_file]
    classes = {outline.class_name for outline in every_outline}
    own_name = role.removeprefix(CLASS_ROLE)
    is_told_apart = classes - {UNCLASSIFIED} or any(outline.is_chosen_by(own_name) for outline in every_outline)
    if not wanted and role.startswith(CLASS_ROLE) and is_told_apart:
        wanted = own_name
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
    channels = 1 if raw.stored_axes.endswith("c") else raw.length("c")
    canvas = Canvas(raw.axes, raw.shape, as_region=role != "labels", channels=channels)
    return replace(location, array=class_name, canvas=canvas)


def _names(outlines: Sequence[Outline]) -> list[str]:
    """Return the names by which those outlines can be chosen."""
    return sorted({name for outline in outlines for name in (outline.class_name, outline.kind) if name})


def _check_none_is_a_region(file: Path, outlines: Sequence[Outline]) -> None:
    """Refuse an outline that marks a region, and would be learnt as an object.

    That is one that encloses others, or that has a class to be ignored, whose name in QuPath ends in a star.
    """
    outlines = [outline for outline in outlines if outline.rings]
    corners = np.array([[outline.box.start, outline.box.stop] for outline in outlines])
    for region in sorted(outlines, key=lambda outline: -outline.box.size)[:LARGEST_TESTED]:
        is_within = ((corners[:, 0] >= region.box.start) & (corners[:, 1] <= region.box.stop)).all(axis=1)
        within = [outlines[number] for number in np.flatnonzero(is_within) if outlines[number] is not region]
        if any(_encloses(region, outline) for outline in within[:LARGEST_TESTED]):
            raise _no_object(file, region, "encloses others", within)
    objects = [outline for outline in outlines if not outline.class_name.endswith("*")]
    if ignored := next((outline for outline in outlines if outline.class_name.endswith("*")), None):
        raise _no_object(file, ignored, f"has the class {ignored.class_name}", objects)


def _no_object(file: Path, region: Outline, cause: str, objects: Sequence[Outline]) -> UserError:
    """Return the refusal of a region, with the name that chooses all the objects and not it, if there is one."""
    of_objects = [name for name in _names(objects) if all(outline.is_chosen_by(name) for outline in objects)]
    of_objects = [name for name in of_objects if not region.is_chosen_by(name)]
    of_region = [name for name in _names([region]) if not any(outline.is_chosen_by(name) for outline in objects)]
    way_out = "Delete it, or give all objects a class or a group that it does not have, and add that to the path."
    if of_objects:
        way_out = f"To take only the objects, add their name to the path, as in `labels: {file / of_objects[0]}`."
    if of_objects and of_region and not region.class_name.startswith("Ignore"):
        way_out += f" If nothing is labelled outside it, add `mask: {file / of_region[0]}`."
    return UserError(f'in {file}, the outline "{region.name}" {cause}, so it is no object. {way_out}')


def _encloses(region: Outline, outline: Outline) -> bool:
    is_in_its_plane = (region.frame, region.section, region.plane) == (outline.frame, outline.section, outline.plane)
    if not is_in_its_plane or not 0 < ENCLOSING_FACTOR * outline.box.size <= region.box.size:
        return False
    # The middle of a large outline will do.
    box = outline.box.centre(halve_to_fit(outline.box.shape, PIXELS_COMPARED))
    own = outline.covers(box)
    return bool(own.any() and region.covers(box)[own].mean() >= ENCLOSED_SHARE)
