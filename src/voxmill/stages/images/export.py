"""One dataset's results in the formats that were asked for."""

from pathlib import Path

from voxmill.planning.images.plan import PlannedItem
from voxmill.stages.images.work import ImageContext
from voxmill.volumes.export import SUFFIXES, Placement, write
from voxmill.volumes.resampling import Resampling


def export(context: ImageContext) -> list[Path]:
    results = context.folder.predictions(context.job.dataset)
    items = {item.name: _placement(item) for item in context.items}
    places = {}
    for kind in context.run.exports(context.dataset):
        draft = context.phases.folder / kind
        places[draft] = results.with_suffix(SUFFIXES[kind])
        write(results, items, draft, kind)
    context.deliver(places)
    return list(places.values())


def _placement(item: PlannedItem) -> Placement | None:
    """Return where an item's results lie in its NIfTI input, if it has one."""
    raw = item.inputs["raw"]
    if not raw.is_nifti or not raw.origin:
        return None
    back = Resampling.by([1 / ratio for ratio in raw.resampling.ratio])
    return Placement(raw.origin.files[0], raw.layout, raw.box.relative_to(item.region), back)
