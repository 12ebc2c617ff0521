"""The warnings of jobs, which are kept for as long as their results are in use, and not only until a log is emptied.

Each result has a hidden folder with a file for each warning. So shards and repeated attempts can all add to it, and
the same warning is there once.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxmill.files import display_path, write_text
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.plan import Plan

# A job may warn of each of a thousand images. Its log has them all.
MOST_PER_JOB = 20
MOST_RUNS_NAMED = 3


def warnings_folder(job: Job, paths: Paths) -> Path:
    """Return the folder with the warnings about a job's result. All train jobs of a run share one."""
    if job.shared:
        return paths.shared_state / "warnings" / job.shared.name
    if not job.run:
        return paths.state / "warnings" / job.stage / job.name
    of_stage = paths.run(job.run).path / ".warnings" / job.stage
    return of_stage if job.stage == "train" else of_stage / Path(job.name).relative_to(job.run)


class _Recorder(logging.Handler):
    def __init__(self, folder: Path, log_file: Path) -> None:
        super().__init__(logging.WARNING)
        self.folder = folder
        self.log_file = log_file
        self.texts: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # An error ends the job or the run, and is reported as that.
        if record.levelno != logging.WARNING:
            return
        text = record.getMessage()
        self.texts.add(text)
        if len(self.texts) > MOST_PER_JOB:
            text = f"there are more warnings in {display_path(self.log_file)}"
        file = self.folder / f"{digest(text)}.txt"
        with suppress(OSError, UnicodeError):
            if not file.exists():
                write_text(file, text)


@contextmanager
def recording_warnings(job: Job, paths: Paths) -> Iterator[None]:
    """Keep each warning that is logged from within as one about the job's result."""
    recorder = _Recorder(warnings_folder(job, paths), paths.log(job.id))
    logger = logging.getLogger("voxmill")
    logger.addHandler(recorder)
    try:
        yield
    finally:
        logger.removeHandler(recorder)


def collect_warnings(plan: Plan) -> list[str]:
    """Return the warnings about all results of a plan, as sentences. One that holds for only some runs names them."""
    runs_by_text: dict[str, dict[str, None]] = {}
    for job in plan.jobs.values():
        if job.shard:
            continue
        for file in sorted(warnings_folder(job, plan.paths).glob("[!.]*.txt")):
            runs = runs_by_text.setdefault(file.read_text("utf-8", "replace"), {})
            if job.run and not job.shared:
                runs[job.run] = None
    # Runs of voxmill 0.1 have their warnings only here.
    for name in plan.runs:
        for caution in plan.paths.run(name).record().cautions:
            runs_by_text.setdefault(caution, {})[name] = None
    return [_sentence(text, list(runs), set(plan.runs)) for text, runs in runs_by_text.items()]


def _sentence(text: str, runs: list[str], all_runs: set[str]) -> str:
    if not text.endswith((".", "?")):
        text += "."
    if not runs or all_runs <= set(runs):
        return text
    names = ", ".join(runs[:MOST_RUNS_NAMED])
    if len(runs) > MOST_RUNS_NAMED:
        names += f" and {len(runs) - MOST_RUNS_NAMED} more"
    return f"{names}: {text}"
