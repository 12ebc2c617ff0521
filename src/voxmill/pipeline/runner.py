"""What all jobs have in common: the log, the lock, the marker, and how an error reaches the user."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from voxmill.errors import DamagedResult, Interrupted, UserError
from voxmill.files import locked, refresh_nfs_cache, remove
from voxmill.pipeline import cluster, markers
from voxmill.pipeline.blockwise import ShardDone
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.job_warnings import recording_warnings, warnings_folder
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.relay import RELAY_VARIABLE, RelayHandler, progress_log
from voxmill.pipeline.stage import Stage

log = logging.getLogger("voxmill")


def run_planned_job(plan: Plan, job_id: str, stage: Stage, threads: int, minutes: float | None = None) -> None:
    """Run a job, or each member of a bundle. A failure ends the process, but only after the other members have run."""
    paths = plan.paths
    job = plan.job(job_id)
    if not job.members:
        log_to([paths.log(job_id)], job.label)
        _run_and_mark(stage, JobContext.of(plan, job_id, threads, minutes))
        return
    log_to([paths.log(job_id)], job.label)
    log.debug("This is a bundle of %d jobs.", len(job.members))
    has_failed = False
    for member in job.members:
        if markers.is_marked(plan.jobs[member], paths):
            # An earlier attempt at this bundle has done it.
            continue
        # Snakemake empties only the bundle's log.
        paths.log(member).unlink(missing_ok=True)
        log_to([paths.log(member), paths.log(job_id)], plan.jobs[member].label)
        try:
            _run_and_mark(stage, JobContext.of(plan, member, threads, minutes))
        except Interrupted:
            raise
        except Exception as error:
            _log_error(error, paths.log(member))
            has_failed = True
    if has_failed:
        sys.exit(1)
    markers.mark(job, paths, [])


def _run_and_mark(stage: Stage, context: JobContext) -> None:
    try:
        with recording_warnings(context.job, context.plan.paths):
            results = _make_shared(stage, context) if context.job.shared else _replace_result(stage, context)
    except ShardDone:
        results = [context.phases.folder]
    markers.mark(context.job, context.plan.paths, results)


def _make_shared(stage: Stage, context: JobContext) -> list[Path]:
    """Make a shared result. Another experiment may be making the same: wait for it, and do not make it twice."""
    job = context.job
    paths = context.plan.paths
    assert job.shared
    with locked(paths.shared_state / "locks" / job.shared.name, shared=bool(job.shard)):
        refresh_nfs_cache(job.shared.parent)
        if not markers.delivery_of(job, paths).is_whole([job.shared]):
            _afresh_if_damaged(stage, context)
    return [job.shared]


def _replace_result(stage: Stage, context: JobContext) -> list[Path]:
    """Make a result that has a fixed path, in place of any earlier version."""
    job = context.job
    paths = context.plan.paths
    lock = paths.marker(f"{job.stage}/{job.name}").with_name("lock")
    with locked(lock, f"Another {job.stage} job is at work here", shared=bool(job.shard)):
        if not job.shard:
            markers.unmark_versions(job, paths)
        if job.run and not stage.after_divergence and context.folder.diverged:
            log.debug("The run diverged, so there is nothing to %s.", job.stage)
            return []
        return _afresh_if_damaged(stage, context)


def _afresh_if_damaged(stage: Stage, context: JobContext) -> list[Path]:
    """Run a stage, and once more from nothing if blocks that it had finished earlier have been lost since."""
    job = context.job
    goes_on_from_earlier_work = job.stage == "train" or job.shard or context.unfinished.exists()
    if not goes_on_from_earlier_work:
        remove(warnings_folder(job, context.plan.paths))
    try:
        return stage.function(context)
    except DamagedResult as error:
        if not error.path.is_relative_to(context.unfinished):
            raise
        if job.shard:
            # Other shards may be at work. The stage's last job finds the same damage.
            raise ShardDone from None
        log.warning("%s is missing or damaged, so this job starts again.", error.path)
    context.phases.discard()
    return stage.function(replace(context))


def log_to(files: list[Path], label: str, level: str = "info", rank: int = 0) -> None:
    """Send messages to the terminal from `level` up, and to those files.

    The files get all messages of rank 0, and those of other ranks from `level` up.
    """
    rank_mark = f"[rank {rank}] " if rank else ""
    for handler in list(log.handlers):
        if isinstance(handler, logging.StreamHandler | RelayHandler):
            log.removeHandler(handler)
            handler.close()
    terminal_handlers = _terminal_handlers(label, rank_mark)
    for handler in terminal_handlers:
        handler.setLevel(level.upper())
        log.addHandler(handler)
    progress_log.handlers = [handler for handler in terminal_handlers if isinstance(handler, RelayHandler) and not rank]
    log.propagate = False
    log.setLevel(level.upper() if rank else logging.DEBUG)
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file_handler = logging.FileHandler(file, encoding="utf-8")
        file_handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {rank_mark}%(message)s"))
        log.addHandler(file_handler)
    # On a full disk, each line would otherwise print a traceback.
    logging.raiseExceptions = False


def _terminal_handlers(label: str, rank_mark: str) -> list[logging.Handler]:
    """Return the relay if somebody listens to it, and else standard error. A cluster keeps that, so it gets both."""
    standard_error = logging.StreamHandler()
    standard_error.setFormatter(logging.Formatter(f"%(label)s: {rank_mark}%(message)s", defaults={"label": label}))
    if RELAY_VARIABLE not in os.environ:
        return [standard_error]
    relay = RelayHandler(Path(os.environ[RELAY_VARIABLE]), label)
    relay.setFormatter(logging.Formatter(f"{rank_mark}%(message)s"))
    return [relay, standard_error] if cluster.SUBMITTED in os.environ else [relay]


def describe_error(error: BaseException) -> str:
    """Return an error as one line for the user."""
    if isinstance(error, Interrupted):
        return f"stopped by {signal.Signals(error.number).name}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


@contextmanager
def exit_on_error(log_file: Path | str) -> Iterator[None]:
    """Log any error from within, and end the process."""
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        log.info("%s. The same snakemake command carries on.", describe_error(stop), extra={"explains_failure": True})
        sys.exit(128 + stop.number)
    except Exception as error:
        _log_error(error, log_file)
        sys.exit(1)


def _log_error(error: Exception, log_file: Path | str) -> None:
    """Log the error that is being handled. Only a fault of voxmill's own shows a traceback on the terminal."""
    if isinstance(error, UserError | OSError):
        log.error("%s", describe_error(error))
        log.debug("It was raised here:", exc_info=True)
    else:
        log.exception("This is a fault in voxmill. Please report it, with %s.", log_file)
