"""A run's first samples as the network will get them, before any training."""

import logging
from pathlib import Path

from voxmill.report.pictures import draw_samples
from voxmill.stages.images.patches import open_patches
from voxmill.stages.images.work import ImageWork

SAMPLES = 8
log = logging.getLogger(__name__)


def preview(work: ImageWork) -> list[Path]:
    batch_size, picture = work.settings.training.batch, work.plan.paths.preview(work.run.name)
    source = open_patches(work, range(min(batch_size, SAMPLES)))
    batches = (source[iteration] for iteration in range(1, -(-SAMPLES // batch_size) + 1))
    samples = [sample for batch in batches for sample in batch.split(len(batch.places))][:SAMPLES]
    annotations = [work.run.datasets[sample.places[0].dataset].items[0].annotation for sample in samples]
    draw_samples(picture, list(zip(samples, annotations)), work.settings.task, work.run.geometry)
    log.info("its first samples are in %s", picture)
    return [picture]
