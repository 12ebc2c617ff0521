"""A run's first samples as the network will get them, before any training."""

import logging
from pathlib import Path

from voxmill.report.pictures import draw_samples
from voxmill.stages.images.patches import open_patches
from voxmill.stages.images.work import ImageContext

SAMPLES = 8
log = logging.getLogger(__name__)


def preview(context: ImageContext) -> list[Path]:
    batch_size, picture = context.settings.training.batch, context.plan.paths.preview(context.run.name)
    source = open_patches(context, range(min(batch_size, SAMPLES)))
    batches = (source[iteration] for iteration in range(1, -(-SAMPLES // batch_size) + 1))
    samples = [sample for batch in batches for sample in batch.split(len(batch.places))][:SAMPLES]
    annotations = [context.run.datasets[sample.places[0].dataset].items[0].annotation for sample in samples]
    draw_samples(picture, list(zip(samples, annotations)), context.settings.task, context.run.geometry)
    log.info("its first samples are in %s", picture)
    return [picture]
