"""One call of the workflow: its plan as the rules see it, and what happens around its jobs."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from voxmill import project
from voxmill.errors import UserError
from voxmill.files import LockBusy, display_path, locked, refresh_nfs_cache, write_text
from voxmill.pipeline import cluster, markers
from voxmill.pipeline.cluster import SUBMITTED
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.halving import decided_needs
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.stage import ResourceRequest
from voxmill.pipeline.watchdog import ParentProcess
from voxmill.planner import make_plan
from voxmill.report import leaderboard
from voxmill.report.ranking import in_order, rank
from voxmill.report.stages import save_best
from voxmill.tracking.store import URI_VARIABLE, Store

PLAN_VARIABLE = "VOXMILL_PLAN"
PYTHON = sys.executable


class Session:
    def __init__(self, plan: Plan, plan_file: Path, config_files: Sequence[Path] = ()) -> None:
        self.plan = plan
        self.plan_file = plan_file
        self.config_files = config_files
        self.done = set(plan.done)
        self.held = ExitStack()
        self.began = time.time()
        self.caller: ParentProcess | None = None
        self.store: Store | None = None

    @staticmethod
    def begin(config_files: Sequence[Path], overrides: Mapping[str, Any]) -> "Session":
        """Plan the experiment, or leave with a message. Cluster jobs find the plan through their environment."""
        default = project.DEFAULT_CONFIG if project.DEFAULT_CONFIG.exists() else project.ROOT / project.DEFAULT_CONFIG
        with exit_with_message():
            plan = make_plan(config_files or [default], overrides, to_run=True)
            store = Store.of(plan.settings)
            # The markers of an experiment that is running are its own business.
            with suppress(LockBusy), lock_experiment(plan.paths):
                markers.reconcile(plan)
            text = plan.to_json()
            plan_file = plan.paths.plans / f"{digest(text)}.json"
            if not plan_file.exists():
                write_text(plan_file, text)
        os.environ[PLAN_VARIABLE] = str(plan_file)
        session = Session(plan, plan_file, config_files)
        session.store = store
        session.caller = ParentProcess.announce(plan.paths.state)
        return session

    @staticmethod
    def rejoin() -> "Session":
        """In a cluster job: the plan as it was made, whatever has happened to the config since."""
        plan_file = Path(os.environ[PLAN_VARIABLE])
        refresh_nfs_cache(plan_file.parent)
        if not plan_file.exists():
            sys.exit(f"{socket.gethostname()} cannot see {plan_file}. Set `results` to a folder that all nodes share.")
        os.environ.setdefault(SUBMITTED, str(time.time()))
        return Session(Plan.load(plan_file, with_runs=False), plan_file)

    def job(self, stage: str, name: str) -> Job:
        return self.plan.jobs[f"{stage}/{name}"]

    def resources(self, stage: str, name: str, attempt: int) -> ResourceRequest:
        return self.job(stage, name).resources.on_attempt(attempt, self.plan.settings.jobs)

    def target(self, stage: str) -> Job:
        """What it means to name a stage: all its jobs, and in halving, those of the finalists."""
        jobs = [job for job in self.plan.jobs.values() if job.stage == stage and not (job.share or job.rung)]
        follows_training = any(job.run and not (job.shared or job.on_request) for job in jobs)
        return Job("target", stage, [job.id for job in jobs], 0, [], after=self.plan.report.after * follows_training)

    def undecided(self, job: Job) -> Job | None:
        """The promotion that must be done before its needs are known."""
        return self.plan.jobs[job.after] if job.after and not self.plan.paths.marker(job.after).exists() else None

    def needs(self, job: Job) -> list[str]:
        """A job that is done needs no shared data: remaking deleted targets must not retrain anything."""
        jobs = self.plan.jobs
        paths = self.plan.paths
        needs = [need for need in decided_needs(job, jobs, paths) if job.id not in self.done or not jobs[need].shared]
        return [str(paths.marker(need)) for need in needs]

    def start(self, on_cluster: bool = False) -> None:
        with exit_with_message():
            self.held.enter_context(lock_experiment(self.plan.paths))
            if on_cluster:
                cluster.check_file_system(self.plan.paths.root, self.plan.paths.lock)
        for earlier in {*self.plan_file.parent.glob("*.json"), *self.plan.paths.state.glob("stop-*")} - {
            self.plan_file
        }:
            earlier.unlink(missing_ok=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._pass_on(number)
        for note in self.plan.notes:
            print(note, file=sys.stderr)
        if self.store and self.plan.report.id not in self.done:
            # In a session of its own, Ctrl-C does not reach it, and it ends with a last sync instead.
            follower = [PYTHON, "-m", "voxmill.tracking.follow", str(self.plan_file)]
            variables = os.environ | {URI_VARIABLE: self.store.uri}
            self.held.enter_context(
                subprocess.Popen(follower, stdin=subprocess.PIPE, env=variables, start_new_session=True)
            )

    def _pass_on(self, number: int) -> None:
        """On SIGTERM, Snakemake only waits for its jobs, even for days. Ctrl-C misses one that is starting."""
        its_own = signal.getsignal(number)
        caller = self.caller
        if not caller or not callable(its_own):
            return

        def stop(number: int, frame: FrameType | None) -> None:
            with suppress(OSError):
                caller.stop_jobs()
            its_own(number, frame)

        signal.signal(number, stop)

    def finish(self) -> None:
        self.held.close()
        if markers.is_marked(self.plan.report, self.plan.paths):
            print(f"\n{format_outcome(self.plan, self.config_files)}\n")

    def fail(self) -> None:
        """Report whatever there is, since Snakemake runs no rule that depends on a failed job."""
        from voxmill.report.html import write_report

        with self.held, exit_with_message():
            paths = self.plan.paths
            for name in self.plan.runs:
                paths.run(name).note_if_killed()
            if any(paths.run(name).record() for name in self.plan.runs):
                markers.unmark_versions(self.plan.report, paths)
                save_best(paths, write_report(self.plan))
                print(f"\n{format_outcome(self.plan, self.config_files)}\n")
            errors = dict.fromkeys(self._errors())
            print(*errors, sep="\n")
            advice = "Once that is mended, the" if errors else "The"
            print(f"Nothing is lost. {advice} same command carries on. Each job's messages are in {paths.logs}.")

    def _errors(self) -> Iterator[str]:
        """The first of each job that failed in this call. Snakemake's own account has buried them by now."""
        paths = self.plan.paths
        for job in self.plan.jobs.values():
            failed = job.id not in self.done and not paths.marker(job.id).exists()
            if failed and (said := paths.logged_error(job.id)) and paths.log(job.id).stat().st_mtime >= self.began:
                yield f"{job.label}: {said}"


def lock_experiment(paths: Paths) -> AbstractContextManager[None]:
    return locked(paths.lock, f"{paths.experiment} is in use by another call of snakemake")


def format_outcome(plan: Plan, config_files: Sequence[Path]) -> str:
    """The leaderboard, and where to look next."""
    groups = rank(plan)
    best = groups[0].best
    verdict = leaderboard.verdict(groups)
    on_path = Path(PYTHON).parent in map(Path, os.get_exec_path())
    command = "voxmill" if on_path else display_path(Path(PYTHON).with_name("voxmill"))
    failed = [entry for entry in in_order(groups) if entry.state == "failed"]
    remarks = [
        f"{entry.run.name} learnt nothing: {entry.folder.learnt_nothing}" for entry in failed[: leaderboard.NAMED]
    ]
    if not leaderboard.are_comparable(groups):
        remarks.append("Not all runs can be compared: each is ranked among those with its validation data and score.")
    return "\n".join(
        [
            leaderboard.as_text_table(leaderboard.as_cells(groups)),
            *(f"\n{remark}" for remark in remarks),
            f"\n{groups[0].name} leads. {verdict}\n" * bool(verdict),
            f"Report:   {plan.paths.report}",
            f"Best run: {best.folder.path if best.state == 'scored' else 'none yet'}",
            *[f"Model:    {plan.paths.model}"] * (best.state == "scored" and plan.paths.model.exists()),
            *(f"Kept:     {folder}, with files that may be your work" for folder in plan.paths.kept_folders()),
            f"MLflow:   {shlex.join([command, 'ui', *map(display_path, config_files)])}",
        ]
    )


@contextmanager
def exit_with_message() -> Iterator[None]:
    """Leave with the message alone, where it is one that the user can act on."""
    try:
        yield
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except UnicodeEncodeError as error:
        sys.exit(f"This locale ({error.encoding}) cannot write {error.object[:60]!a}. Set PYTHONUTF8=1.")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}." if error.filename else str(error))
