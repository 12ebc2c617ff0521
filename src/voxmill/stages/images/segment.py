"""One dataset's prediction, decoded with the tuned settings."""

from pathlib import Path

from voxmill.stages.images.results import table_suffix, write_table
from voxmill.stages.images.segmenting import segment_images
from voxmill.stages.images.work import ImageContext
from voxmill.stages.images.writing import Draft, fill_scales
from voxmill.stages.work import read_versioned


def segment(context: ImageContext) -> list[Path]:
    task = context.settings.task.with_decoder(read_versioned(context.folder.decoder_file)["chosen"])
    settings, phases, results = (
        context.run.settings.prediction,
        context.phases,
        context.folder.predictions(context.job.dataset),
    )
    drafts = {
        results / item.name / "prediction": Draft(
            phases, Path(item.name, "segmentation"), item.region.shape, item.geometry, settings.zarr_format
        )
        for item in context.items
    }
    measured = segment_images(phases, task, drafts, settings.segment_block)
    fill_scales(phases, list(drafts.values()))

    places = {draft.path: results / draft.name for draft in drafts.values()}
    if suffix := table_suffix(task, context.run.geometry):
        write_table(phases.folder / "table", task, phases.draft, context.items, measured)
        places[phases.folder / "table"] = results.with_suffix(suffix)
    context.deliver(places)
    return list(places.values())
