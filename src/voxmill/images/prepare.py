"""The stage `prepare`: copying one of a dataset's arrays to chunked OME-Zarr on the experiment's grid.

The result is one image, or one for each item of a collection. The values are checked and converted on the way. For a
dataset with `annotated: objects`, this stage also makes the mask, from the prepared labels and raw.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError, error_prefix
from voxmill.images.context import ImageContext
from voxmill.images.plan import LABELLING, PlannedArray, PlannedItem, kind_of, setting_of
from voxmill.images.results import Draft, check_drafts
from voxmill.io.readers import ArrayLocation
from voxmill.io.stored import wrap_read_errors
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.hashing import file_stamp
from voxmill.sampling.normalisation import with_channels
from voxmill.targets.labels import connected_pieces, is_among, open_gaps
from voxmill.targets.partial_labels import CONTEXT, Samples, find_contrast, known_voxels, sample_intensities
from voxmill.volumes.box import Box, along_axis
from voxmill.volumes.geometry import fine_axes

Read = Callable[[Box], np.ndarray]
"""A function that returns an array's values in a box."""
# Raw is stored as float32, which must resolve its range into this many levels.
LEAST_STEPS = 64
log = logging.getLogger(__name__)


def prepare(context: ImageContext, result: Path) -> None:
    """Write the job's array for each item of its dataset."""
    if context.job.role == "evident":
        write_object_masks(context)
        return
    sources = {item.name: item.inputs[context.job.role] for item in context.items}
    write_inputs(context.phases, sources, key=f"datasets.{context.job.dataset}.{setting_of(context.job.role)}")
    log.debug("Wrote %s to %s.", next(iter(sources.values())), context.job.shared)


def write_inputs(phases: Phases, sources: dict[str, PlannedArray], key: str | None = None) -> None:
    """Convert and resample each array block by block, and write it at its name in the stage's draft.

    `key` is the dotted config key that errors are reported under.
    """
    drafts = {name: Draft(phases, Path(name), source.box.shape, source.geometry) for name, source in sources.items()}
    # The least and greatest values of the blocks that were read from the open array.
    extremes = set[float]()

    @lru_cache(maxsize=1)
    def open_array(origin: ArrayLocation) -> Any:
        """Keep a file open for all its slices, which follow one another."""
        open_files.close()
        return open_files.enter_context(origin.open()).data

    @lru_cache(maxsize=1)
    def opened(name: str) -> Read:
        extremes.clear()
        return _converted(sources[name], _reader(sources[name], open_array), extremes)

    def copy(block: tuple[str, Box]) -> set[float]:
        name, box = block
        source = sources[name]
        with error_prefix(source, key=key):
            smooth = kind_of(source.role) not in LABELLING
            drafts[name].write(box, source.resampling.read(opened(name), source.layout.shape, box, smooth))
        return extremes

    blocks = [(name, box) for name, draft in drafts.items() for box in draft.blocks]
    extremes_by_name = defaultdict[str, set](set)
    with ExitStack() as open_files:
        for (name, _), block_extremes in zip(blocks, phases.each("copy", blocks, copy)):
            extremes_by_name[name] |= block_extremes
    check_drafts(drafts.values())
    stamp_of = cache(file_stamp)
    for name, source in sources.items():
        with error_prefix(source, key=key):
            if source.role == "raw":
                _check_precision(extremes_by_name[name])
            else:
                _check_binary(extremes_by_name[name])
            # Otherwise new content would be stored, for good, under the key of the old.
            if stamp_of(source.content) != source.stamp:
                phases.discard()
                raise UserError("it changed after the jobs were planned. Call snakemake again.")


def write_object_masks(context: ImageContext) -> None:
    """Write the mask of each item of a dataset with `annotated: objects`, from its prepared labels and raw.

    A first phase samples the intensities in and around the objects, and a second writes which voxels are known.
    """
    spacing = context.run.geometry.spacing
    phases = context.phases
    masks = {item.name: item.inputs["evident"] for item in context.items}
    drafts = {name: Draft(phases, Path(name), mask.box.shape, mask.geometry) for name, mask in masks.items()}
    blocks = [(item, box) for item in context.items for box in drafts[item.name].blocks]

    def read(item: PlannedItem, box: Box) -> tuple[np.ndarray, np.ndarray, tuple]:
        """Return raw and the annotated voxels around a block, and the index of the block in them."""
        assert item.labels
        extent = item.labels.box
        around = box.grow([math.floor(CONTEXT * min(spacing) / size) for size in spacing]) & Box.of(extent.shape)
        raw, labels = (context.prepared.open(item, role, extent).read(around) for role in ("raw", item.labels.role))
        return with_channels(raw, len(spacing)), labels != 0, box.relative_to(around).index

    def sample(block: tuple[PlannedItem, Box]) -> Samples:
        raw, inside, core = read(*block)
        return sample_intensities(raw, inside, spacing, core)

    sampled = itertools.groupby(zip(blocks, phases.each("sample", blocks, sample)), key=lambda pair: pair[0][0].name)
    contrasts = {name: find_contrast([samples for _, samples in item_blocks]) for name, item_blocks in sampled}

    def write(block: tuple[PlannedItem, Box]) -> None:
        item, box = block
        raw, inside, core = read(*block)
        drafts[item.name].write(box, known_voxels(raw, inside, spacing, contrasts[item.name])[core])

    phases.each("copy", blocks, write)
    check_drafts(drafts.values())


def _reader(source: PlannedArray, open_array: Callable[[ArrayLocation], Any]) -> Read:
    """Open an array, or generate a phantom's, and return the function that reads it in its layout."""
    if source.phantom:
        from voxmill.images.phantom import tissue

        raw, labels = tissue(source.phantom.shape, source.phantom.seed)
        return lambda box: source.layout.read(raw if source.role == "raw" else labels, box)

    origin = source.origin
    assert origin
    data = open_array(origin)

    def read(box: Box) -> np.ndarray:
        with wrap_read_errors(origin.files[0]):
            return source.layout.read(data, box)

    return read


def _converted(source: PlannedArray, read: Read, extremes: set[float]) -> Read:
    """Wrap `read` so that it checks the values and converts them to the type that their role is stored in."""
    options = source.options
    if source.role == "kept":
        return partial(_kept, options, read)
    if source.role != "labels":
        as_class = partial(_as_class, extremes=None if options.get("nonzero") else extremes)
        as_raw = partial(_as_raw, extremes=extremes)
        converters: dict[str, Callable] = {"raw": as_raw, "mask": _as_mask, "labels": as_class}
        return lambda box: converters.get(kind_of(source.role), _as_further)(read(box))

    def ids(box: Box) -> np.ndarray:
        values = read(box)
        background = options.get("background", [0])
        wanted = ~is_among(values, options.get("ignore", []))
        wanted &= ~is_among(values, background)
        if "select" in options:
            wanted &= is_among(values, options["select"])
        labels = _as_labels(np.where(wanted, values, np.zeros((), values.dtype)))
        # Where 0 is no background it is an id, and takes a value that has become free.
        labels[wanted & (values == 0)] = background[0] % 2**64
        return labels

    if not source.is_cleaned:
        return ids
    whole = ids(Box.of(source.layout.shape))
    whole = connected_pieces(whole) if options.get("connected") else whole
    whole = open_gaps(whole, options.get("gap", 0), fine_axes(source.geometry.spacing))
    return lambda box: whole[box.index]


def _kept(options: dict[str, Any], read: Read, box: Box) -> np.ndarray:
    """Return where the labels in that box have no value that is ignored, and lie in an annotated section."""
    kept = ~is_among(read(box), options.get("ignore", []))
    if "sections" in options:
        axis = options["section_axis"]
        is_annotated = np.isin(range(box.start[axis], box.stop[axis]), options["sections"])
        kept &= along_axis(is_annotated, axis, kept.ndim)
    return kept


def _as_raw(values: np.ndarray, extremes: set[float] | None = None) -> np.ndarray:
    """Return intensities in their own integer type, or as float32.

    `extremes` collects the least and the greatest value of each block that loses digits in float32.
    """
    if values.dtype.kind != "f":
        return values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="))
    if not (np.abs(values) <= np.finfo(np.float32).max).all() or np.isinf(values).any():
        raise UserError("it holds NaN or infinite values. Replace them, and give a `mask` that leaves them out.")
    if extremes is not None and values.dtype.itemsize > 4:
        extremes |= {float(values.min()), float(values.max())}
    return values.astype(np.float32)


def _as_further(values: np.ndarray) -> np.ndarray:
    """Return the values of a further array as float32."""
    converted = _as_raw(values).astype(np.float32)
    if values.dtype.kind in "iu" and (np.abs(converted) >= 2**24).any():
        raise UserError("it holds whole numbers from 2²⁴ up, which float32 would change. Save it with smaller ones.")
    return converted


def _as_labels(values: np.ndarray) -> np.ndarray:
    """Return ids as uint64, or refuse values that are negative or not whole."""
    wrong = values < 0
    if values.dtype.kind == "f":
        wrong |= (values != np.floor(values)) | np.isinf(values)
    if wrong.any():
        value = values[wrong][0]
        way_out = ""
        if value < 0 and value % 1 == 0:
            way_out = (
                f" If it marks what is not annotated, add `ignore: {value:.0f}`; "
                f"if no object, `background: {value:.0f}`."
            )
        raise UserError(f"it holds {value}, which is no id. Labels are whole numbers from 0 up.{way_out}")
    return values.astype(np.uint64)


def _as_mask(values: np.ndarray) -> np.ndarray:
    if np.isnan(values).any():
        raise UserError("it holds NaN. A mask is 0 where the labels are unknown, and any other number elsewhere.")
    return values != 0


def _as_class(values: np.ndarray, extremes: set | None) -> np.ndarray:
    """Return where a class is.

    `extremes` collects each block's least and greatest value besides 0. It is `None` if several values are allowed.
    """
    if np.isnan(values).any() or (values < 0).any():
        raise UserError("it holds NaN or negative values. A class is 0 outside; give a `mask` for what is unknown.")
    inside = values != 0
    if extremes is not None and inside.any():
        extremes |= {values[inside].min().item(), values[inside].max().item()}
        _check_binary(extremes)
    return inside


def _check_precision(extremes: set[float]) -> None:
    """Refuse intensities whose range is so narrow, for their size, that float32 would lose the contrast."""
    low = min(extremes, default=0)
    high = max(extremes, default=0)
    if 0 < high - low < LEAST_STEPS * np.spacing(np.float32(max(abs(low), abs(high)))):
        raise UserError(
            f"its values lie within {high - low:.3g} of {low:.10g}, and float32 would keep next to none of that "
            "contrast. Subtract the offset, and save it again."
        )


def _check_binary(extremes: set[float]) -> None:
    """Refuse a class's array that has more than one value besides 0."""
    if len(extremes) > 1:
        raise UserError(
            f"it is not binary: it holds {min(extremes)} and {max(extremes)}. If all values but 0 are the class, write "
            "`{path: ..., nonzero: true}`; if they are several classes, give it as `labels`."
        )
