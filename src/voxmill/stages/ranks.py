"""Several processes for one run, through torchrun. The job starts them, and stays to pass signals on."""

import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from voxmill.caller import ParentProcess, stop_with_parent
from voxmill.errors import Interrupted, UserError
from voxmill.files import write_text
from voxmill.planning.plan import Plan
from voxmill.stages.devices import use_device
from voxmill.stages.fitting import fit
from voxmill.stages.logs import exit_on_error, log_to
from voxmill.stages.work import JobContext
from voxmill.training.interruptions import SignalHandler
from voxmill.training.team import DistributedGroup, ProcessGroup

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(context: JobContext, devices: list[str]) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    threads = max(context.threads // len(devices), 1)
    with tempfile.TemporaryDirectory(prefix="voxmill-") as folder, SignalHandler(ProcessGroup()) as signals:
        caller = ParentProcess.announce(Path(folder))
        write_text(Path(folder, "plan.json"), context.plan.to_json())
        _prepare_environment(threads)
        # They meet in files, since torch's own store would listen on every network.
        options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
        options += [f"--nproc-per-node={len(devices)}", "--local-addr=127.0.0.1", f"--log-dir={folder}"]
        command = ["--module", __name__, folder, context.job.id, str(threads), *devices]
        # In a thread, torchrun leaves the signals to this process, and so kills no rank in the middle of a step.
        with ThreadPoolExecutor(1) as pool:
            torchrun = pool.submit(run, parse_args(options + command))
            while wait([torchrun], timeout=0.1).not_done:
                if signals.received:
                    caller.stop_jobs()
    try:
        torchrun.result()
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        raise Interrupted(signals.received) if signals.received else _cause(statuses) from None


def _prepare_environment(threads: int) -> None:
    os.environ |= {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONSAFEPATH": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, LOOPBACK)
    # Each rank reports its own error. torchrun would add a page on each.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed"):
            logging.getLogger(name).setLevel(logging.CRITICAL)


def _cause(statuses: dict[int, int]) -> Exception:
    # Once one rank has failed, torchrun itself sends SIGTERM to the others.
    statuses = {rank: code for rank, code in statuses.items() if code != -signal.SIGTERM}
    if not statuses:
        return Interrupted(signal.SIGTERM)
    if killed := [f"rank {rank} by {signal.Signals(-code).name}" for rank, code in statuses.items() if code < 0]:
        return UserError(f"a process was killed: {', '.join(killed)}. The same snakemake command carries on.")
    if min(statuses.values()) > 128:
        return Interrupted(min(statuses.values()) - 128)
    return UserError("training failed. The messages above, which are also in the run's train.log, say why.")


def _main(folder: str, job: str, threads: str, *devices: str) -> None:
    plan, rank = Plan.load(Path(folder, "plan.json")), int(os.environ["RANK"])
    context = JobContext.of(plan, job, int(threads))
    training, files = context.run.settings.training, [plan.paths.log(job), context.folder.log_file]
    log_to(files, context.run.name, training.other_ranks_log_level if rank else training.log_level, rank)
    with exit_on_error(str(context.folder.log_file)), stop_with_parent():
        device = use_device(devices[rank], context.threads)
        fit(context, device, DistributedGroup(f"{folder}/ranks", rank, len(devices), device))


if __name__ == "__main__":
    _main(*sys.argv[1:])
