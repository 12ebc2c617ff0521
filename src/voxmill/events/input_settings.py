"""From an input's settings and what its file holds to how it is read. This fills in what the config leaves open."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext

import h5py

from voxmill.errors import UserError, current_interface, error_prefix, format_shape
from voxmill.events.expressions import columns_in, require_columns
from voxmill.events.hdf5 import Images, StoredHits, holds_hits
from voxmill.events.readings import Channels, HitReading, ImageReading, Reading
from voxmill.tasks.events import EventInput
from voxmill.volumes.box import Point
from voxmill.volumes.layout import MOST_COLOURS

USUAL_POSITIONS = (("pos_x", "pos_y", "pos_z"), ("x", "y", "z"))
USUAL_TIMES = (("time",), ("t",))
USUAL_DIRECTION = ("dir_x", "dir_y", "dir_z")
# Other columns are taken only when they are named, since a simulation's hits often carry its truths.
USUAL_SIGNALS = ("tot", "charge")


def choose_reading(name: str, settings: EventInput, file: h5py.File) -> Reading:
    """Return how the input of that name is read from a file."""
    array = settings.array or "x"
    if settings.bins:
        if not (holds_hits(file, array) or settings.where or f"{array}_indices" in file):
            raise UserError(
                f"{array} ({format_shape(file[array].shape)}) holds no lists of hits, which need {array}_indices. "
                "If it holds images, remove `bins`."
            )
        return image_reading(name, settings, array, None)
    if not settings.channels and (settings.list_settings or settings.where or holds_hits(file, array)):
        stored = StoredHits(file, array)
        return hit_reading(name, settings, array, stored.table.columns, stored.usual_length)
    return image_reading(name, settings, array, Images(file, array).shape)


def image_reading(name: str, settings: EventInput, array: str, stored_shape: Point | None) -> ImageReading:
    """Return the reading of images of that shape, or without one, of hits that are binned."""
    if settings.where and stored_shape:
        raise UserError("this is a cut on hits. To cut events, give their dataset one.", f"task.inputs.{name}.where")
    shape = stored_shape or tuple(map(len, settings.bins.values()))
    bins = tuple((column, binning.as_edges()) for column, binning in settings.bins.items())
    return ImageReading(array, shape, _channels(name, settings, shape), bins, settings.weight, settings.where)


def hit_reading(name: str, settings: EventInput, array: str, stored: Sequence[str], usual_length: int) -> HitReading:
    """Return the reading of lists of hits that have the columns `stored`.

    Position, time and direction are looked for among the columns that are taken. Those that are named are taken too.
    """
    offered = settings.columns or stored
    position = tuple(settings.position or _first_present(USUAL_POSITIONS, offered))
    times = (settings.time,) if settings.time else _first_present(USUAL_TIMES, offered)
    has_direction = set(USUAL_DIRECTION) <= set(offered)
    direction = tuple(settings.direction or (USUAL_DIRECTION if has_direction else ()))
    if not settings.columns and not position:
        raise UserError(
            f"its hits have the columns {', '.join(stored)}. Say which the network gets, as in "
            "`task.inputs: {NAME: {columns: [u, v, signal], position: [u, v]}}`, or give `bins` there."
        )
    signals = [] if settings.columns else [column for column in USUAL_SIGNALS if column in stored]
    columns = tuple(dict.fromkeys([*(settings.columns or ()), *position, *times, *direction, *signals]))
    with error_prefix(key=f"task.inputs.{name}") if current_interface().has_config else nullcontext():
        for column in columns:
            require_columns(column, stored, array)
        _check_roles(settings, columns, stored)
        if settings.speed and not (times and position):
            raise UserError("`speed` needs the hits' position and time. Name them in `position` and `time`.")
    return HitReading(
        array,
        columns,
        position,
        time=times[0] if times else None,
        direction=direction,
        speed=settings.speed,
        time_zero=settings.time_zero,
        most_hits=settings.most_hits,
        where=settings.where,
        usual_length=max(min(usual_length, settings.most_hits), 1),
    )


def _check_roles(settings: EventInput, columns: Sequence[str], stored: Sequence[str]) -> None:
    """Refuse an expression that stands in for a column of the position or the time, unless that role is given."""
    open_roles = {
        "position": () if settings.position else USUAL_POSITIONS,
        "time": () if settings.time else USUAL_TIMES,
    }
    given = [*(settings.position or ()), settings.time]
    for role, namings in open_roles.items():
        absent = {column for naming in namings for column in naming}.difference(columns)
        for text in columns:
            if text not in given and (replaced := absent.intersection(columns_in(text, stored))):
                raise UserError(
                    f'"{text}" is among the columns, and {min(replaced)} is not. Say what gives the hits\' {role}, '
                    f"with `{role}`, which may have expressions too."
                )


def _first_present(namings: Sequence[Sequence[str]], offered: Collection[str]) -> tuple[str, ...]:
    """Return the offered columns of the first naming that has any."""
    present = (tuple(column for column in naming if column in offered) for naming in namings)
    return next(filter(None, present), ())


def _channels(name: str, settings: EventInput, shape: Point) -> Channels:
    """Return where the channels of an input's images are: as its settings say, or else by a guess from the shape.

    Either reading of a short axis gives the network all values, so a wrong guess does no harm.
    """
    guess: Channels = "none"
    if len(shape) == 4 or (len(shape) > 1 and not settings.bins and min(shape[0], shape[-1]) <= MOST_COLOURS):
        guess = "first" if shape[0] <= MOST_COLOURS < shape[-1] and not settings.bins else "last"
    channels = settings.channels or guess
    axes = len(shape) if channels == "none" else len(shape) - 1
    if not 1 <= axes <= 3:
        raise UserError(
            f"`{channels}` leaves {axes} axes of space in an image of {format_shape(shape)}, and "
            "there can be 1 to 3. Remove it.",
            key=f"task.inputs.{name}.channels",
        )
    return channels
