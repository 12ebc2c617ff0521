"""What the jobs that predict share: their device and their timing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from voxmill.files import write_json
from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.work import Work
from voxmill.training import timing

log = logging.getLogger(__name__)


@contextmanager
def prediction_device(work: Work) -> Iterator[torch.device]:
    with claimed_devices(work.run.settings.training.device, 1) as (device,):
        yield use_device(device, work.threads)


def record_timing(work: Work, found: timing.Timing) -> None:
    write_json(work.folder.timing_file(work.job.dataset), {f"prediction/{work.job.dataset}": found})
    log.info("predicting %s took %s", work.job.dataset, timing.describe(found))
