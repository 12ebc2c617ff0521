"""What the jobs that predict share: their device and their timing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from voxmill.files import write_json
from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.work import JobContext
from voxmill.training import timing

log = logging.getLogger(__name__)


@contextmanager
def prediction_device(context: JobContext) -> Iterator[torch.device]:
    with claimed_devices(context.run.settings.training.device, 1) as (device,):
        yield use_device(device, context.threads)


def record_timing(context: JobContext, found: timing.Timing) -> None:
    write_json(context.folder.timing_file(context.job.dataset), {f"prediction/{context.job.dataset}": found})
    log.info("predicting %s took %s", context.job.dataset, timing.describe(found))
