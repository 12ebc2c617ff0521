"""The processes that train one run together."""

import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, Self, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from voxmill.errors import Interrupted, UserError
from voxmill.files import write_text
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.runner import exit_on_error, log_to
from voxmill.pipeline.watchdog import ParentProcess, stop_with_parent
from voxmill.training.callback import Step
from voxmill.training.devices import use_device

T = TypeVar("T")
# The others wait while rank 0 validates or writes. A rank that dies is noticed at once, not by this.
PATIENCE = timedelta(hours=2)


class ProcessGroup:
    """A team of one."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, for every rank."""
        return [value]

    def barrier(self) -> None:
        """Wait for the others. This fails if one is gone, where NCCL would wait on."""
        self.gather(None)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, for every rank."""
        return self.gather(value)[0]

    def share(self, module: nn.Module) -> nn.Module:
        """The module, with gradients that are the mean over the team."""
        return module

    def no_sync(self, shared: nn.Module) -> AbstractContextManager:
        """Within this, gradients only add up."""
        return nullcontext()

    def part_of(self, batch_size: int) -> range:
        return range(batch_size * self.rank // self.size, batch_size * (self.rank + 1) // self.size)


class DistributedGroup(ProcessGroup):
    """Gradients travel by NCCL between GPUs. All else travels by gloo, which fails when a rank is gone."""

    def __init__(self, meeting: str, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.FileStore(meeting, size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        self.talk = distributed.new_group(backend="gloo", timeout=PATIENCE)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, self.talk)
        except RuntimeError as error:
            raise UserError("another of the run's processes has ended. The run's train.log says why.") from error
        return values

    def share(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module, find_unused_parameters=True)

    def no_sync(self, shared: nn.Module) -> AbstractContextManager:
        assert isinstance(shared, DistributedDataParallel)
        return shared.no_sync()


# Signals end a run between two steps, never within one.


SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class SignalHandler:
    """Within it, a signal is only noted. As the last observer on every rank, it lets all end at the same step."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.received = 0

    def __enter__(self) -> Self:
        # `nohup` asks that SIGHUP be ignored.
        heeded = [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self.before = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def __call__(self, step: Step) -> None:
        lasts, received = zip(*self.group.gather((step.last, self.received)))
        step.last = any(lasts)
        if any(received) and not (step.last or step.next_step_queued):
            raise Interrupted(max(received))

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait for the step.
            signal.signal(number, signal.SIG_DFL)


# Several processes for one run, through torchrun. The job starts them, and stays to pass signals on.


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
    from voxmill.training.job import fit

    plan = Plan.load(Path(folder, "plan.json"))
    rank = int(os.environ["RANK"])
    context = JobContext.of(plan, job, int(threads))
    training = context.run.settings.training
    files = [plan.paths.log(job), context.folder.log_file]
    log_to(files, context.run.name, training.other_ranks_log_level if rank else training.log_level, rank)
    with exit_on_error(str(context.folder.log_file)), stop_with_parent():
        device = use_device(devices[rank], context.threads)
        fit(context, device, DistributedGroup(f"{folder}/ranks", rank, len(devices), device))


if __name__ == "__main__":
    _main(*sys.argv[1:])
