"""Bring one run to its iteration, from its newest checkpoint if it has one."""

import sys
from pathlib import Path

from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.execution import run_job
from voxmill.stages.fitting import fit
from voxmill.stages.ranks import launch
from voxmill.stages.work import JobContext
from voxmill.training.team import ProcessGroup


def train(context: JobContext) -> list[Path]:
    folder, training = context.folder, context.settings.training
    with claimed_devices(training.device, training.devices) as devices:
        if len(devices) > 1:
            launch(context, devices)
        else:
            fit(context, use_device(devices[0], context.threads), ProcessGroup())
    return [folder.record_file] if folder.diverged else [folder.record_file, folder.model_file]


if __name__ == "__main__":
    plan_file, job, log_file, threads = sys.argv[1:]
    run_job(plan_file, job, log_file, int(threads))
