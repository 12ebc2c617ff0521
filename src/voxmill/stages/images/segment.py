"""One dataset's prediction, decoded with the tuned settings."""

import logging
from pathlib import Path

from voxmill.files import remove, remove_partials, replacing
from voxmill.stages.images.results import (
    OBJECTS,
    finish_segmentation,
    open_prediction,
    table_suffix,
    write_image,
    write_table,
)
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import read_versioned
from voxmill.volumes import export

log = logging.getLogger(__name__)


def segment(work: ImageWork) -> list[Path]:
    task = work.settings.task.with_decoder(read_versioned(work.folder.decoder_file)["chosen"])
    settings, predictions = work.run.settings.prediction, work.folder.predictions(work.job.dataset)
    results = []
    for item in work.items:
        ((_, segmentation),) = task.decode(
            open_prediction(work.folder.result(work.job.dataset, item.name, "prediction"))
        )
        result = work.folder.result(work.job.dataset, item.name, "segmentation")
        remove_partials(result)
        with replacing(result) as partial:
            write_image(partial, segmentation.volume, settings.zarr_format)
            finish_segmentation(partial, task, segmentation)
        log.debug("Wrote %s.", result)
        results.append(result)

    names = [item.name for item in work.items]
    remove(predictions.with_suffix(OBJECTS))
    if table := table_suffix(task, work.run.geometry):
        write_table(predictions.with_suffix(table), task, predictions, names)
        results.append(predictions.with_suffix(table))

    for kind, suffix in export.SUFFIXES.items():
        file = predictions.with_suffix(suffix)
        # An earlier export would pass for one of this segmentation.
        remove(file)
        if kind in (settings.export or ()):
            with replacing(file) as partial:
                export.write(predictions, names, partial, kind)
            results.append(file)
    return results
