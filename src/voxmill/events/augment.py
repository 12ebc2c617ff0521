"""The symmetries that a config declares for its detector: what they act on, and whether they can act on all of it.

An event whose hits are rotated, but not its image or its vertex, would teach the network something false. Names are
all that tells a position from an energy, so whatever is named after an axis that moves must be moved, or be declared
as unchanged.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from voxmill.errors import UserError, suggest
from voxmill.events.config import AXES, Augment
from voxmill.events.readings import HitReading, Reading, hit_readings
from voxmill.sampling.hit_lists import spread_of
from voxmill.sampling.symmetries import Symmetries
from voxmill.tasks._heads import Direction
from voxmill.tasks.events import Events

KEY = "training.augment"
# The axis in a name such as x, pos_x, x0, px, posx or posX.
AXIS_IN_A_NAME = re.compile(
    r"(?i:(?<![a-z])(?:[pvdun]|pos|dir|vtx|vertex)?([xyz]))(?![a-z])|(?<=[a-z])([XYZ])(?![a-z])"
)
ANGLES = {"azimuth": "xy", "phi": "xy", "zenith": "z", "theta": "z", "eta": "z"}
"""The axes that the usual angles depend on, once the vector's length is given."""


def symmetries_of(
    augment: Augment, task: Events, readings: Mapping[str, Reading], means: Mapping[str, np.ndarray]
) -> Symmetries:
    """Return the moves of a config that `check_augment` has passed. `means` has the moments of the training hits."""
    moved = _moved_inputs(augment, readings)
    name, reading = max(moved.items(), key=lambda pair: len(pair[1].position))
    moments = means[name][:, reading.layout.position]
    mean_position, _ = moments
    if augment.centre:
        _check_centre(augment, mean_position, spread_of(moments))
    steps = {axis: None if degrees == "any" else round(360 / degrees) for axis, degrees in augment.rotate.items()}
    return Symmetries(
        rotations={AXES.index(axis): steps[axis] for axis in sorted(steps)},
        mirrors=sorted({AXES.index(axis) for axis in augment.mirror or ()}),
        centre=np.array(augment.centre) if augment.centre else mean_position,
        inputs=list(moved),
        directions=[placed.targets for placed in task.placed() if placed.name in _moved_heads(augment, task)],
    )


def check_augment(augment: Augment, task: Events, readings: Mapping[str, Reading]) -> None:
    """Refuse symmetries that would move some of an event and leave the rest as it is."""
    moved = _moved_inputs(augment, readings)
    if not moved:
        raise UserError("it moves lists of hits, and no input is one. Remove it, or an input's `bins`.", key=KEY)
    unchanged = augment.unchanged or []
    known = [*task.heads, *readings, *(column for reading in moved.values() for column in reading.columns)]
    for name in unchanged:
        if name not in known:
            raise UserError(f'there is no head, input or column "{name}". {suggest(name, known)}', f"{KEY}.unchanged")
    for name, reading in moved.items():
        _check_vector(augment, reading.position, f"task.inputs.{name}.position")
        if reading.direction:
            _check_vector(augment, reading.direction, f"task.inputs.{name}.direction")
        if augment.centre and len(augment.centre) < len(reading.position):
            raise UserError(f"give a number for each of {', '.join(reading.position)}.", key=f"{KEY}.centre")
    for name, head in _moved_heads(augment, task).items():
        _check_vector(augment, head.columns, f"task.heads.{name}.columns")
    for name, description in _unmoved_parts(augment, task, readings):
        if name not in unchanged:
            raise UserError(
                f"{description}, and would stay as it is while the hits are rotated or mirrored. Remove one of the "
                f"two. If it is the same for the moved event, list {name} under `unchanged`.",
                key=KEY,
            )


def _check_centre(augment: Augment, mean_position: np.ndarray, spread: np.ndarray) -> None:
    """Refuse a centre that lies outside the hits, about which they would be moved to where no sensor is."""
    assert augment.centre
    axes = [number for number, axis in enumerate(AXES[: len(spread)]) if axis in _moving_axes(augment)]
    if np.linalg.norm(np.array(augment.centre)[axes] - mean_position[axes]) > np.linalg.norm(spread[axes]):
        around = ", ".join(f"{value:.6g}" for value in mean_position)
        raise UserError(
            f"the training hits lie around [{around}], so they would be moved out of the detector. Remove this.",
            key=f"{KEY}.centre",
        )


def _moving_axes(augment: Augment) -> set[str]:
    """Return the axes along which a rotation or a mirror changes a position."""
    return {*(augment.mirror or ()), *(other for axis in augment.rotate for other in AXES if other != axis)}


def _moved_inputs(augment: Augment, readings: Mapping[str, Reading]) -> dict[str, HitReading]:
    lists = hit_readings(readings)
    return {name: reading for name, reading in lists.items() if name not in (augment.unchanged or ())}


def _moved_heads(augment: Augment, task: Events) -> dict[str, Direction]:
    heads = {name: head for name, head in task.heads.items() if isinstance(head, Direction)}
    return {name: head for name, head in heads.items() if name not in (augment.unchanged or ())}


def _unmoved_parts(augment: Augment, task: Events, readings: Mapping[str, Reading]) -> Iterator[tuple[str, str]]:
    """Yield the name and a description of each input, column and head that is not moved, but seems to need it."""
    moving = _moving_axes(augment)
    for name, reading in readings.items():
        if not isinstance(reading, HitReading):
            yield name, f"the input {name} is an image"
    for name, reading in _moved_inputs(augment, readings).items():
        for column in reading.columns:
            if column not in (*reading.position, *reading.direction) and moving & _axes_named_in(column):
                yield column, f"the column {column} of {name} is not in its `position` or `direction`"
    for name, head in task.heads.items():
        for source in [] if isinstance(head, Direction) else head.sources:
            if moving & _axes_named_in(source):
                yield name, f"the head {name} learns {source}, whose name suggests an axis"


def _check_vector(augment: Augment, columns: Sequence[str], key: str) -> None:
    """Refuse a vector that lacks an axis which the moves need, or whose components are not in the order x, y, z."""
    needed = AXES if "z" in _moving_axes(augment) else AXES[:2]
    named = [_axes_named_in(column) for column in columns]
    is_misplaced = any(len(axes) == 1 and axes != {axis} for axis, axes in zip(AXES, named))
    if len(columns) < len(needed) or is_misplaced:
        raise UserError(
            f"{KEY} takes these for {', '.join(needed)}, in that order, and they are [{', '.join(columns)}]. "
            "Give them so.",
            key=key,
        )


def _axes_named_in(text: str) -> set[str]:
    """Return the axes that a column or an expression seems to depend on.

    >>> [sorted(_axes_named_in(text)) for text in ("energy", "max(dir_z, 0)", "posX", "px", "azimuth", "bjorkeny")]
    [[], ['z'], ['x'], ['x'], ['x', 'y'], []]
    """
    axes = {"".join(groups).lower() for groups in AXIS_IN_A_NAME.findall(text)}
    return axes.union(*(ANGLES.get(word, "") for word in re.findall("[a-z]+", text.lower())))
