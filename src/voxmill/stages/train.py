"""Bring one run to its iteration, from its newest checkpoint if it has one."""

import sys
from pathlib import Path

from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.execution import execute
from voxmill.stages.fitting import fit
from voxmill.stages.ranks import launch
from voxmill.stages.work import Work
from voxmill.training.team import Team


def train(work: Work) -> list[Path]:
    folder, training = work.folder, work.settings.training
    with claimed_devices(training.device, training.devices) as devices:
        if len(devices) > 1:
            launch(work, devices)
        else:
            fit(work, use_device(devices[0], work.threads), Team())
    return [folder.record_file] if folder.diverged else [folder.record_file, folder.model_file]


if __name__ == "__main__":
    plan_file, job, log_file, threads = sys.argv[1:]
    execute(plan_file, job, log_file, int(threads))
