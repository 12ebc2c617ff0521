"""What all jobs share: the log, the lock and the marker."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from voxmill.errors import DamagedResult, Interrupted, UserError
from voxmill.files import locked, refresh_nfs_cache
from voxmill.pipeline import markers
from voxmill.pipeline.blockwise import ShardDone
from voxmill.pipeline.cluster import allowed_threads
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.watchdog import stop_with_parent

log = logging.getLogger("voxmill")


def run_job(plan_file: str, job_id: str, log_file: str, threads: int, minutes: float | None = None) -> None:
    """A stage with a shared result is given the path to write it at; the others return what they wrote."""
    threads = allowed_threads(threads)
    # Zarr would take a thread for each core of the node. It reads this when it is imported.
    os.environ.setdefault("ZARR_THREADING__MAX_WORKERS", str(threads + 1))
    with exit_on_error(log_file), stop_with_parent():
        plan = Plan.load(Path(plan_file), job_id)
        log_to([Path(log_file)], label := plan.jobs[job_id].label)
        with _importing():
            context = JobContext.of(plan, job_id, threads)
            job = context.job
            stage = context.part(context.job.stage)
        if job.stage == "train":
            # Snakemake empties a job's log whenever it starts the job again.
            log_to([Path(log_file), context.folder.log_file], label, context.run.settings.training.log_level)
        from voxmill.training.job import stop_before_time_limit

        try:
            with stop_before_time_limit(context, minutes) if job.stage == "train" else nullcontext():
                results = (_make_shared if job.shared else _replace_own)(stage, context)
        except ShardDone:
            results = [context.phases.folder]
        markers.mark(job, plan.paths, results)


@contextmanager
def _importing() -> Iterator[None]:
    """Imports make many objects and no garbage. Looking for some would take a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _make_shared(stage: Callable, context: JobContext) -> list[Path]:
    """Another experiment may be making the same result: wait for it, and do not make it twice."""
    result = context.job.shared
    assert result

    def make(context: JobContext) -> list[Path]:
        stage(context, context.phases.draft)
        context.deliver({context.phases.draft: result})
        return [result]

    with locked(context.plan.paths.shared_state / "locks" / result.name, shared=bool(context.job.share)):
        refresh_nfs_cache(result.parent)
        if not markers.delivery_of(context.job, context.plan.paths).is_whole([result]):
            _afresh_if_damaged(make, context)
    return [result]


def _replace_own(stage: Callable, context: JobContext) -> list[Path]:
    job = context.job
    paths = context.plan.paths
    lock = paths.marker(f"{job.stage}/{job.name}").with_name("lock")
    with locked(lock, f"Another {job.stage} job is at work here", shared=bool(job.share)):
        if not job.share:
            markers.unmark_versions(job, paths)
        if job.run and job.stage not in ("preview", "train", "snapshots") and context.folder.diverged:
            log.debug("The run diverged, so there is nothing to %s.", job.stage)
            return []
        return _afresh_if_damaged(stage, context)


def _afresh_if_damaged(stage: Callable[[JobContext], list[Path]], context: JobContext) -> list[Path]:
    """Run a stage, and once more from nothing if blocks that it had finished earlier have been lost since."""
    try:
        return stage(context)
    except DamagedResult as error:
        if not error.path.is_relative_to(context.unfinished):
            raise
        if context.job.share:
            # Other shares may be at work. The stage's last job finds the same damage.
            raise ShardDone from None
        log.warning("%s is missing or damaged, so this job starts again.", error.path)
    context.phases.discard()
    return stage(replace(context))


# Where a job's messages go, and how an error reaches the user.


def log_to(files: list[Path], label: str, level: str = "info", rank: int = 0) -> None:
    """The terminal gets messages from `level` up. The files get all of rank 0's, and the others' from `level` up."""
    mark = f"[rank {rank}] " if rank else ""
    terminal = logging.StreamHandler()
    terminal.setFormatter(logging.Formatter(f"%(label)s: {mark}%(message)s", defaults={"label": label}))
    terminal.setLevel(level.upper())
    for handler in log.handlers:
        handler.close()
    log.handlers = [terminal]
    log.propagate = False
    log.setLevel(level.upper() if rank else logging.DEBUG)
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        log.addHandler(everything := logging.FileHandler(file, encoding="utf-8"))
        everything.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {mark}%(message)s"))
    # On a full disk, each line would otherwise print a traceback.
    logging.raiseExceptions = False


def describe_error(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return f"stopped by {signal.Signals(error.number).name}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


@contextmanager
def exit_on_error(log_file: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        log.error("%s", describe_error(error))
        log.debug("It was raised here:", exc_info=True)
        sys.exit(1)
    except (Interrupted, KeyboardInterrupt) as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        log.info("%s. The same snakemake command carries on.", describe_error(stop))
        sys.exit(128 + stop.number)
    except Exception:
        log.exception("This is a fault in voxmill. Please report it, with %s.", log_file)
        sys.exit(1)
