"""The record, in a stored segmentation, of the files that it was made of. By it, a viewer finds raw and the labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from voxmill.images.dataset_config import Phantom
from voxmill.images.plan import InputImage, kind_of
from voxmill.io import store
from voxmill.io.readers import ArrayLocation
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout


@dataclass(frozen=True)
class InputRecord:
    """A whole input array, on its own grid."""

    origin: ArrayLocation | None
    phantom: Phantom | None
    layout: Layout
    geometry: Geometry
    channel_names: tuple[str, ...]


@cache
def _adapter() -> TypeAdapter:
    return TypeAdapter(dict[str, InputRecord])


def record_inputs(draft: Path, place: Path, image: InputImage, native: Geometry | None = None) -> None:
    """Record an image's raw and labels in the draft of its segmentation, which is to lie at `place`.

    A relative path is stored as seen from there, so that both can be moved together. `native` is the geometry of
    raw's items, if the segmentation has another than the plan.
    """
    first = image.items[0]
    records = {}
    for role, array in first.inputs.items():
        if kind_of(role) not in ("raw", "labels"):
            continue
        layout, names = array.measured or (array.layout, array.channel_names)
        geometry = native or array.on_own_grid().geometry
        if first.place:
            # A crop of labels has other indices for its slices than raw has.
            own_index = [index for _, index in layout.fixed]
            start = [in_raw - index for in_raw, index in zip(first.place.index, own_index)]
            geometry = first.place.geometry.moved(start).around(geometry)
        origins = [origin for item in image.items if (origin := item.inputs[role].origin)]
        origin = _moved(_with_all_sections(origins), lambda file: _seen_from(place, file)) if origins else None
        records[role] = InputRecord(origin, array.phantom, replace(layout, fixed=()), geometry, tuple(names))
    store.set_facts(draft, inputs=_adapter().dump_python(records, mode="json"))


def read_inputs(segmentation: Path) -> dict[str, InputRecord]:
    """Return the inputs that a segmentation was made of, by role. One that voxmill 0.1 wrote names none."""
    records = _adapter().validate_python(store.read_facts(segmentation).get("inputs", {}))

    def from_here(file: Path) -> Path:
        return Path(os.path.normpath(segmentation.resolve() / file))

    return {
        role: replace(record, origin=record.origin and _moved(record.origin, from_here))
        for role, record in records.items()
    }


def _seen_from(folder: Path, file: Path) -> Path:
    return file if file.is_absolute() else Path(os.path.relpath(file.absolute(), folder.resolve()))


def _moved(origin: ArrayLocation, move: Callable[[Path], Path]) -> ArrayLocation:
    further = tuple(_moved(channel, move) for channel in origin.further_channels)
    return replace(origin, files=tuple(map(move, origin.files)), further_channels=further)


def _with_all_sections(origins: Sequence[ArrayLocation]) -> ArrayLocation:
    """Return the location of a stack, given those of its slices. Each slice of a folder names only its own file."""
    files = {place: file for origin in origins for place, file in zip(origin.places, origin.files)}
    further = tuple(map(_with_all_sections, zip(*(origin.further_channels for origin in origins))))
    whole = replace(origins[0], further_channels=further)
    return replace(whole, files=tuple(files.values()), places=tuple(files)) if files else whole
