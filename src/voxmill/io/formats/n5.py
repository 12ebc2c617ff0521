"""Reading N5. It lists its axes from x on, so they are reversed here, as other programs in Python do."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from voxmill.files import read_json
from voxmill.io.lazy_arrays import LazyArray
from voxmill.io.stored import Request, StoredArray, choose, from_attributes, matching, wrap_read_errors
from voxmill.volumes.box import Box

_REVERSED_ATTRIBUTES = ("axes", "resolution", "offset", "units")
_FINEST = "s0"


class _Dataset(LazyArray):
    """An N5 dataset with its axes reversed."""

    def __init__(self, folder: Path) -> None:
        place = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{folder.resolve()}/"}}
        self.store = tensorstore.open(place, read=True).result().T
        super().__init__(self.store.shape, self.store.dtype.numpy_dtype)

    def read(self, box: Box) -> np.ndarray:
        return self.store[box.index].read().result()


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the paths of the datasets that a pattern matches. Any other name stands for one."""
    with wrap_read_errors(file):
        return matching(file, list(_images(file, "")), wanted) if glob.has_magic(wanted) else [wanted]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the requested dataset, the finest scale of the requested group, or the only image."""
    file = request.file
    with wrap_read_errors(file):
        names = list(_images(file, request.array)) or list(_images(file, ""))
        name = choose(file, {name: _Dataset(_finest(file / name)) for name in names}, _meant(request.array, names))
        folder = _finest(file / name)
        stored = from_attributes(_Dataset(folder), folder.relative_to(file).as_posix(), _geometry(folder))
    yield replace(stored, content=(folder,))


def _meant(wanted: str, names: list[str]) -> str:
    """Return the only image within the wanted group, or else the wanted name itself."""
    return names[0] if len(names) == 1 and names[0].startswith(f"{wanted}/") else wanted


def _attributes(folder: Path) -> dict[str, Any]:
    file = folder / "attributes.json"
    return read_json(file) if file.is_file() else {}


def _finest(folder: Path) -> Path:
    return folder / _FINEST if "dimensions" in _attributes(folder / _FINEST) else folder


def _images(file: Path, group: str) -> Iterator[str]:
    """Yield the paths of the datasets in a group. A group of scales counts as one."""
    folder = file / group
    if "dimensions" in _attributes(_finest(folder)):
        yield group
    elif folder.is_dir():
        for member in sorted(folder.glob("*/")):
            yield from _images(file, member.relative_to(file).as_posix())


def _geometry(folder: Path) -> dict[str, Any]:
    """Return the attributes of N5 Viewer, Paintera or COSEM as `from_attributes` takes them."""
    own = _attributes(folder)
    if transform := own.get("transform"):
        # COSEM's are in the reversed order already.
        return transform | {"voxel_size": transform.get("scale", []), "offset": transform.get("translate", [])}
    inherited = _attributes(folder.parent)
    stated = inherited | own
    if isinstance(pixels := stated.get("pixelResolution"), dict):
        stated |= {"resolution": pixels.get("dimensions", []), "units": [pixels.get("unit")]}
    elif pixels:
        stated["resolution"] = pixels
    geometry = {key: np.ravel(stated[key])[::-1] for key in _REVERSED_ATTRIBUTES if key in stated}
    if "resolution" in geometry and "resolution" not in own and "downsamplingFactors" in own:
        geometry["resolution"] = geometry["resolution"] * own["downsamplingFactors"][::-1]
    return geometry
