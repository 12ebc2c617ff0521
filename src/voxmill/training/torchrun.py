"""Starting several processes for one run, through torchrun. The job stays, to pass signals on to them."""

import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from voxmill.errors import Interrupted, UserError
from voxmill.files import write_text
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.watchdog import ParentProcess
from voxmill.training.distributed import ProcessGroup, SignalHandler

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(context: JobContext, devices: list[str]) -> None:
    """Run a train job with a process for each of those devices, and raise what has ended it early."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    threads = max(context.threads // len(devices), 1)
    with tempfile.TemporaryDirectory(prefix="voxmill-") as folder, SignalHandler(ProcessGroup()) as signals:
        parent = ParentProcess.announce(Path(folder))
        write_text(Path(folder, "plan.json"), context.plan.to_json())
        _prepare_environment(threads)
        # They meet in files, since torch's own store would listen on every network.
        options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
        options += [f"--nproc-per-node={len(devices)}", "--local-addr=127.0.0.1", f"--log-dir={folder}"]
        command = ["--module", "voxmill.job", f"{folder}/plan.json", context.job.id, "--rank-of", folder]
        command += [str(threads), *devices]
        # In a thread, torchrun leaves the signals to this process, and so kills no rank in the middle of a step.
        with ThreadPoolExecutor(1) as pool:
            torchrun = pool.submit(run, parse_args(options + command))
            while wait([torchrun], timeout=0.1).not_done:
                if signals.received:
                    parent.stop_jobs()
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
    """Return the error that the exit statuses of the failed ranks stand for."""
    # Once one rank has failed, torchrun itself sends SIGTERM to the others.
    statuses = {rank: code for rank, code in statuses.items() if code != -signal.SIGTERM}
    if not statuses:
        return Interrupted(signal.SIGTERM)
    if killed := [f"rank {rank} by {signal.Signals(-code).name}" for rank, code in statuses.items() if code < 0]:
        return UserError(f"a process was killed: {', '.join(killed)}. The same snakemake command carries on.")
    if min(statuses.values()) > 128:
        return Interrupted(min(statuses.values()) - 128)
    return UserError("training failed. The messages above, which are also in the run's train.log, say why.")
