"""What the jobs that predict share: their device, their folder and their timing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from voxmill.files import remove_partials, replacing, write_json
from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.work import Work
from voxmill.training import timing

log = logging.getLogger(__name__)


@contextmanager
def predicting(work: Work) -> Iterator[tuple[torch.device, Path]]:
    result = work.folder.predictions(work.job.dataset)
    remove_partials(result)
    with claimed_devices(work.run.settings.training.device, 1) as (device,), replacing(result) as partial:
        yield use_device(device, work.threads), partial


def record_timing(work: Work, found: timing.Timing, device: torch.device) -> None:
    dataset, found = work.job.dataset, found | timing.peak_memory(device)
    write_json(work.folder.timing_file(dataset), {f"prediction/{dataset}": found})
    log.info("predicting %s took %s", dataset, timing.describe(found))
