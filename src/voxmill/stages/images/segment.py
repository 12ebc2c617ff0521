"""One dataset's prediction, decoded with the tuned settings."""

from pathlib import Path

from voxmill.stages.images.results import table_suffix, write_table
from voxmill.stages.images.segmenting import segment_images
from voxmill.stages.images.work import ImageWork
from voxmill.stages.images.writing import Draft, fill_scales
from voxmill.stages.work import read_versioned


def segment(work: ImageWork) -> list[Path]:
    task = work.settings.task.with_decoder(read_versioned(work.folder.decoder_file)["chosen"])
    settings, steps, results = work.run.settings.prediction, work.steps, work.folder.predictions(work.job.dataset)
    drafts = {
        results / item.name / "prediction": Draft(
            steps, Path(item.name, "segmentation"), item.region.shape, item.geometry, settings.zarr_format
        )
        for item in work.items
    }
    measured = segment_images(steps, task, drafts, settings.segment_block)
    fill_scales(steps, list(drafts.values()))

    places = {draft.path: results / draft.name for draft in drafts.values()}
    if suffix := table_suffix(task, work.run.geometry):
        write_table(steps.folder / "table", task, steps.draft, work.items, measured)
        places[steps.folder / "table"] = results.with_suffix(suffix)
    work.deliver(places)
    return list(places.values())
