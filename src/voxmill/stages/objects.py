"""The table of the objects in a dataset's segmentations."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voxmill.decoding.table import columns, measure_objects
from voxmill.files import as_csv, write_text
from voxmill.tasks import Task
from voxmill.volumes import store


def write_objects(path: Path, task: Task, results: Path, items: Sequence[str]) -> None:
    """It has the columns `image` and `class` only where there are such."""
    geometry = store.open_image(results / items[0] / "segmentation").geometry
    header = ["image"] * bool(items[0]) + ["class"] * bool(task.class_names[0]) + columns(geometry.axes)

    def rows() -> Iterator[list[Any]]:
        for item in items:
            segmentation = store.open_image(results / item / "segmentation")
            for name, layer in task.layers(segmentation.read()).items():
                for row in measure_objects(layer, segmentation.geometry):
                    yield [*filter(None, (item, name)), *row]

    write_text(path, as_csv(header, rows()))
