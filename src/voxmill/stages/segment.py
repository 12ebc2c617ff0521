"""One dataset's prediction, decoded with the tuned settings."""

import logging
from pathlib import Path

from voxmill.files import remove_partials, replacing
from voxmill.stages.work import Work, read_versioned
from voxmill.volumes import store

log = logging.getLogger(__name__)


def segment(work: Work) -> list[Path]:
    task = work.settings.task.with_decoder(read_versioned(work.folder.decoder_file)["chosen"])
    results = []
    for item in work.items:
        prediction = store.open_image(work.folder.result(work.job.dataset, item.name, "prediction"))
        ((_, segments),) = task.decode(prediction.read())
        result = work.folder.result(work.job.dataset, item.name, "segmentation")
        remove_partials(result)
        with replacing(result) as partial:
            store.create_image(partial, segments.shape, segments.dtype, prediction.geometry).write(
                prediction.box, segments
            )
        log.debug("Wrote %d segments to %s.", segments.max(), result)
        results.append(result)
    return results
