"""Reading the settings in a `model.pt` without torch, which would take seconds and gigabytes beside the training."""

import pickle
import zipfile
from pathlib import Path
from typing import Any


class _Skipped(dict):
    """What stands in for a tensor, and for any other object that is not plain data."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()


class _PlainDataUnpickler(pickle.Unpickler):
    """Reads the plain data in a pickle. It imports nothing that the pickle names, and so runs none of its code."""

    def find_class(self, module: str, name: str) -> type:
        return _Skipped

    def persistent_load(self, reference: Any) -> None:
        return None


def read_without_tensors(file: Path) -> dict[str, Any]:
    """Return the content of a `model.pt`, with an empty dict in place of each tensor."""
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as pickled:
            return _PlainDataUnpickler(pickled).load()
