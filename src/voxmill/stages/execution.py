"""What all jobs share: the log, the marker, and errors that reach the user as one message."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

from voxmill.errors import UserError
from voxmill.files import locked, remove_partials, replacing
from voxmill.planning import markers
from voxmill.planning.plan import Plan
from voxmill.stages.work import Work

# A stage with a shared result is given the path to write it at; the others return what they wrote.
Stage = Callable[[Work, Path], None] | Callable[[Work], list[Path]]
log = logging.getLogger("voxmill")


def execute(stage: Stage, plan_file: str, name: str, log_file: str, threads: int) -> None:
    """Run the job of that name. A stage's function is named after the stage."""
    plan = Plan.load(Path(plan_file))
    job = plan.jobs[f"{stage.__name__}/{name}"]
    _log_to(Path(log_file), job.stage if job.shared or not job.run else job.run)
    try:
        results = (_make_shared if job.shared else _replace_own)(stage, Work(plan, job, threads))
    except (UserError, OSError) as error:
        log.error("%s", error)
        log.debug("It was raised here:", exc_info=True)
        sys.exit(1)
    except KeyboardInterrupt:
        log.info("stopped. The same snakemake command carries on.")
        sys.exit(130)
    except Exception:
        log.exception("This is a fault in voxmill. Please report it, with %s.", log_file)
        sys.exit(1)
    markers.mark(job, plan.paths, results)


def _make_shared(stage: Callable, work: Work) -> list[Path]:
    """Another experiment may be making the same result: wait for it, and do not make it twice."""
    result = work.job.shared
    assert result
    with locked(work.plan.paths.shared_state / "locks" / result.name):
        if not result.exists():
            remove_partials(result)
            with replacing(result) as partial:
                stage(work, partial)
    return [result]


def _replace_own(stage: Callable, work: Work) -> list[Path]:
    marker = work.plan.paths.marker(work.job.id)
    with locked(marker.with_name("lock"), f"Another {work.job.stage} job is at work here"):
        markers.unmark_versions(work.job, work.plan.paths)
        if work.job.run and work.job.stage not in ("train", "snapshots") and work.folder.diverged:
            log.debug("The run diverged, so there is nothing to %s.", work.job.stage)
            return []
        return stage(work)


def _log_to(file: Path, label: str) -> None:
    """Everything goes to the file; what a waiting user wants to know also goes to the terminal."""
    file.parent.mkdir(parents=True, exist_ok=True)
    everything, terminal = logging.FileHandler(file, encoding="utf-8"), logging.StreamHandler()
    everything.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    terminal.setFormatter(logging.Formatter(f"{label}: %(message)s"))
    terminal.setLevel(logging.INFO)
    log.handlers, log.propagate = [everything, terminal], False
    log.setLevel(logging.DEBUG)
