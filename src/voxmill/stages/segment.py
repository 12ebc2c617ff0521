"""One dataset's prediction, decoded with the tuned settings."""

import logging
from pathlib import Path

from voxmill.files import remove, remove_partials, replacing
from voxmill.stages.objects import write_objects
from voxmill.stages.work import Work, read_versioned
from voxmill.volumes import export, store

log = logging.getLogger(__name__)


def segment(work: Work) -> list[Path]:
    task = work.settings.task.with_decoder(read_versioned(work.folder.decoder_file)["chosen"])
    settings, predictions = work.run.settings.prediction, work.folder.predictions(work.job.dataset)
    results = []
    for item in work.items:
        prediction = store.open_image(work.folder.result(work.job.dataset, item.name, "prediction"))
        ((_, segments),) = task.decode(prediction.read())
        result = work.folder.result(work.job.dataset, item.name, "segmentation")
        remove_partials(result)
        with replacing(result) as partial:
            image = store.create_image(
                partial, segments.shape, segments.dtype, prediction.geometry, settings.zarr_format
            )
            image.write(image.box, segments)
            store.set_names(partial, classes=task.class_names)
            store.add_scales(partial, are_ids=True)
        log.debug("Wrote %s.", result)
        results.append(result)

    names, table = [item.name for item in work.items], work.folder.objects(work.job.dataset)
    remove(table)
    if task.finds_objects:
        write_objects(table, task, predictions, names)
        results.append(table)

    for kind, suffix in export.SUFFIXES.items():
        file = predictions.with_suffix(suffix)
        # An earlier export would pass for one of this segmentation.
        remove(file)
        if kind in (settings.export or ()):
            with replacing(file) as partial:
                export.write(predictions, names, partial, kind)
            results.append(file)
    return results
