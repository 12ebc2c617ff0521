"""Which axis of an array is which, from the config, its file, and the arrays beside it."""

from contextlib import suppress

from voxmill.config.images.datasets import ImageDataset
from voxmill.errors import UserError, format_shape
from voxmill.planning.images.headers import Header
from voxmill.planning.images.plan import kind_of
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes


def raw_layout(dataset: ImageDataset, headers: dict[str, Header], likely_axes: str | None) -> Layout:
    raw = headers["raw"]
    if dataset.axes:
        return Layout(_with_the_files_channels(dataset.axes.lower(), raw), raw.shape)
    hint = len(dataset.voxel_size or raw.stored.voxel_size or likely_axes or ())
    axes = name_axes(raw.shape, raw.stored.axes, _spatial_axes(hint, headers))
    is_video = "t" in (likely_axes or "") and "z" not in (raw.stored.axes or "") and "t" not in axes
    return Layout(axes.replace("z", "t") if is_video else axes, raw.shape)


def layout_beside(raw: Layout, raw_header: Header, header: Header) -> Layout:
    """That of raw, unless its own file names other axes."""
    stated, raw_stated = header.stored.axes or "", raw_header.stored.axes or ""
    following = _following(raw, header)
    # What overrules raw's file overrules a file that says the same.
    if not stated.strip("?") or stated in (raw_stated, _spatial(raw_stated)):
        return following

    own = following
    with suppress(UserError):
        own = Layout(name_axes(header.shape, stated, len(raw.axes)), header.shape)
    if own.axes != raw.axes:
        # Programs call the sections of a stack channels or frames, when they do not know.
        return following
    if "?" not in stated or (_fits(own, raw) and not _fits(following, raw)):
        return own
    if raw_stated and _fits(own, raw) and _order(own) != _order(following):
        raise UserError(
            f"its {format_shape(header.shape)} could be {own.stored_axes}, as its format suggests, or {following.stored_axes}, "
            "like raw. Save it in a file that names all its axes, such as an ImageJ TIFF."
        )
    return following


def _with_the_files_channels(axes: str, raw: Header) -> str:
    """`axes` need not name channels that the file does. It may name some that a grey image of a collection lacks."""
    stated, spatial = raw.stored.axes or "?", _spatial(axes)
    is_stack = bool(raw.origin and raw.origin.stacked)
    if stated.count("c") == 1 and len(spatial) == len(stated) - 1 and (axes == spatial or is_stack):
        return f"{spatial[: stated.index('c')]}c{spatial[stated.index('c') :]}"
    return spatial if len(spatial) == len(stated) and not set(stated) & set("c?") else axes


def _spatial_axes(hint: int, headers: dict[str, Header]) -> int | None:
    """How many raw has, if that can be told."""
    shape = headers["raw"].shape
    may_have_colours = min(shape) <= MOST_COLOURS
    labels = [header for role, header in headers.items() if kind_of(role) == "labels"]
    if not hint and may_have_colours and labels and len(labels[0].shape) == len(shape) - 1:
        hint = len(shape) - 1
    # A voxel size for y and x alone does not make channels of a stack's sections.
    return hint if 0 < hint <= min(len(shape), 3) and (hint == 3 or may_have_colours) else None


def _following(raw: Layout, header: Header) -> Layout:
    """With the axes in raw's order, with or without its channels and its axes of length 1."""
    shape, long = header.shape, iter(_order(raw))
    readings = [_spatial(raw.stored_axes), raw.stored_axes, raw.axes]
    if sum(side > 1 for side in shape) == len(_order(raw)):
        idle = (axis for axis in "czt" if axis not in raw.axes)
        readings.append("".join(next(long) if side > 1 else next(idle, "") for side in shape))
    layouts = []
    for axes in readings:
        with suppress(UserError):
            layouts.append(Layout(axes, shape))
    fitting = [layout for layout in layouts if _fits(layout, raw)] or [own for own in layouts if own.axes == raw.axes]
    if fitting or layouts:
        return (fitting or layouts)[0]
    return Layout(name_axes(shape, header.stored.axes, len(raw.axes) if len(shape) > len(raw.axes) else None), shape)


def _fits(layout: Layout, raw: Layout) -> bool:
    return (layout.axes, layout.shape) == (raw.axes, raw.shape)


def _order(layout: Layout) -> str:
    return "".join(axis for axis in layout.stored_axes if axis in layout.axes)


def _spatial(axes: str) -> str:
    return axes.replace("c", "")
