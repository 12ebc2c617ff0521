"""A dataset of images in words."""

import math

from voxmill.errors import format_shape
from voxmill.planning.images.grid import describe_voxels
from voxmill.planning.images.plan import MADE_OF_LABELS, ImageRun, PlannedDataset


def describe_images(run: ImageRun) -> list[str]:
    return list(map(_describe_dataset, run.datasets.values()))


def _describe_dataset(dataset: PlannedDataset) -> str:
    item, shapes = dataset.items[0], sorted({item.region.shape for item in dataset.items}, key=math.prod)
    geometry, channels = item.geometry, item.inputs["raw"].layout.channels
    extent = format_shape(shapes[0]) + f" to {format_shape(shapes[-1])}" * (len(shapes) > 1)
    several = f"{len(dataset.items)} {'videos' if 't' in geometry.axes else 'images'} of "
    lines = [
        f"  {dataset.name} ({dataset.split}): {several * bool(item.name)}{extent} voxels "
        f"({geometry.axes}) of {describe_voxels(geometry)}, "
        f"{channels} channel{'s' * (channels > 1)}"
    ]
    for role, found in item.inputs.items():
        if found.origin and role not in MADE_OF_LABELS:
            facts = [format_shape(found.layout.stored_shape), f"read as {found.layout.stored_axes}"]
            facts += ["grey"] * (set(found.layout.picked or ()) == {0})
            facts += [f"from voxel {list(found.box.start)}"] * (found.box != item.inputs["raw"].box)
            lines.append(f"    {role}: {found} ({', '.join(facts)}){', …' * (len(dataset.items) > 1)}")
    return "\n".join(lines)
