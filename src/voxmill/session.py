"""One call of the workflow: its plan as the rules see it, and what happens before and after its jobs."""

import atexit
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from voxmill import project
from voxmill.errors import UserError
from voxmill.files import LockBusy, display_path, locked, refresh_nfs_cache, remove, write_text
from voxmill.job import PLAN_VARIABLE
from voxmill.modalities import load_plan
from voxmill.pipeline import cluster, markers, warm_start
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.halving import decided_needs
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.job_warnings import collect_warnings
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.presets import LOCAL, Execution
from voxmill.pipeline.stage import ResourceRequest
from voxmill.pipeline.watchdog import ParentProcess
from voxmill.planner import make_plan
from voxmill.report.stages import save_best_model
from voxmill.terminal.progress import ProgressDisplay
from voxmill.terminal.screen import open_screen, printable
from voxmill.tracking.store import URI_VARIABLE, Store

PYTHON = sys.executable
# With fewer jobs to run, importing all libraries ahead would take longer than it saves.
FEWEST_JOBS_STARTED_WARM = 3


class Session:
    """What the Snakefile holds on to, in Snakemake's main process and in each cluster job."""

    def __init__(self, plan: Plan, plan_file: Path, config_files: Sequence[Path] = ()) -> None:
        self.plan = plan
        self.plan_file = plan_file
        self.config_files = config_files
        self.done = set(plan.done)
        self.began = time.time()
        # The experiment's lock and the helper processes, from `start` to `finish` or `fail`.
        self.held = ExitStack()
        self.parent: ParentProcess | None = None
        self.store: Store | None = None
        self.display: ProgressDisplay | None = None

    @staticmethod
    def begin(config_files: Sequence[Path], overrides: Mapping[str, Any], execution: Execution = LOCAL) -> "Session":
        """Plan the experiment, or leave with a message. Jobs find the plan through their environment."""
        default = project.DEFAULT_CONFIG if project.DEFAULT_CONFIG.exists() else project.ROOT / project.DEFAULT_CONFIG
        with exit_with_message():
            plan = make_plan(config_files or [default], overrides, to_run=True, execution=execution)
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
        session.parent = ParentProcess.announce(plan.paths.state)
        return session

    @staticmethod
    def rejoin() -> "Session":
        """Return the session in a cluster job: the plan as it was made, whatever has happened to the config since."""
        plan_file = Path(os.environ[PLAN_VARIABLE])
        refresh_nfs_cache(plan_file.parent)
        if not plan_file.exists():
            sys.exit(f"{socket.gethostname()} cannot see {plan_file}. Set `results` to a folder that all nodes share.")
        os.environ.setdefault(cluster.SUBMITTED, str(time.time()))
        return Session(load_plan(plan_file, with_runs=False), plan_file)

    def job(self, rule: str, name: str) -> Job:
        """Return the job or bundle that a rule's wildcard names."""
        return self.plan.job(f"{rule}/{name}")

    def resources(self, rule: str, name: str, attempt: int) -> ResourceRequest:
        """Return what a job asks a cluster for on that attempt."""
        return self.job(rule, name).resources.on_attempt(attempt, self.plan.settings.jobs)

    def target(self, stage: str) -> Job:
        """Return a job that needs all jobs of a stage. In halving, it needs only those of the finalists."""
        jobs = [job for job in self.plan.jobs.values() if job.stage == stage and not (job.shard or job.rung)]
        follows_training = any(job.run and not (job.shared or job.on_request) for job in jobs)
        last_rung = self.plan.promotions[-1].id if self.plan.promotions and follows_training else ""
        after = self.plan.report.after if any(job.for_best for job in jobs) else last_rung
        return Job("target", stage, [job.id for job in jobs], after=after)

    def undecided(self, job: Job) -> Job | None:
        """Return the promotion that must be done before a job's needs are known, if it is not done yet."""
        if job.after and not self.plan.paths.marker(job.after).exists():
            return self.plan.jobs[job.after]
        return None

    def needs(self, job: Job) -> list[str]:
        """Return the markers that a job waits for."""
        plan = self.plan
        needs = decided_needs(job, plan.jobs, plan.paths)
        if job.id in self.done:
            # Making deleted targets again must not retrain anything.
            needs = [need for need in needs if not plan.jobs[need].may_be_gone]
        return [str(plan.paths.marker(need)) for need in dict.fromkeys(map(plan.scheduled_as, needs))]

    def jobs_of_markers(self, files: Iterable[str]) -> list[Job]:
        """Return the jobs whose markers, or whose bundles' markers, are among the outputs that Snakemake will make."""
        wanted = set(map(Path, files))
        plan = self.plan
        return [job for job in plan.jobs.values() if plan.paths.marker(plan.scheduled_as(job.id)) in wanted]

    def job_of_outputs(self, files: Iterable[str]) -> Job | None:
        """Return the job or bundle that makes those files, or `None` for one of the user's own rules."""
        return next(filter(None, (self._jobs_by_marker.get(Path(file)) for file in files)), None)

    @cached_property
    def _jobs_by_marker(self) -> dict[Path, Job]:
        return {self.plan.paths.marker(job.id): job for job in (self.plan.jobs | self.plan.bundles).values()}

    def say(self, text: str) -> None:
        """Show a message on the terminal, above any bars."""
        if self.display:
            self.display.say(text)
        else:
            print(printable(text), file=sys.stderr)

    def start(self, jobs: Sequence[Job], on_cluster: bool = False, shows_progress: bool = False) -> None:
        """Lock the experiment for those jobs. If they will change any run, start the process that updates MLflow.

        Unless this process `shows_progress`, each job writes its own messages to its standard error.
        """
        paths = self.plan.paths
        with exit_with_message():
            self.held.enter_context(lock_experiment(paths))
            if on_cluster:
                cluster.check_file_system(paths.root, paths.lock)
        for earlier in [*paths.plans.glob("*.json"), *paths.state.glob("stop-*")]:
            if earlier != self.plan_file:
                earlier.unlink(missing_ok=True)
        remove(paths.relays)
        if shows_progress:
            self.display = ProgressDisplay(paths, open_screen(sys.stderr))
            # After an error of its own, Snakemake calls neither `finish` nor `fail`.
            atexit.register(self.display.close)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._stop_jobs_on(number)
        for note in self.plan.notes:
            self.say(note)
        changes_runs = any(not job.shared and not job.on_request for job in jobs)
        if self.store and changes_runs and not self.plan.settings.model.source:
            command = [PYTHON, "-m", "voxmill.tracking.follow", str(paths.root), paths.name]
            variables = os.environ | {URI_VARIABLE: self.store.uri}
            # In a session of its own, Ctrl-C does not reach it, and it ends with a last sync instead.
            follower = subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True)
            self.held.enter_context(follower)

    def warm_python(self, jobs: Sequence[Job]) -> str:
        """Return the shell command that stands for Python while those jobs run on this machine."""
        if len({self.plan.scheduled_as(job.id) for job in jobs}) < FEWEST_JOBS_STARTED_WARM:
            return shlex.quote(PYTHON)
        return self.held.enter_context(warm_start.serving(PYTHON))

    def _stop_jobs_on(self, number: int) -> None:
        """Pass a signal on. At SIGTERM Snakemake only waits for its jobs, and Ctrl-C misses one that is starting."""
        snakemakes_handler = signal.getsignal(number)
        parent = self.parent
        if not parent or not callable(snakemakes_handler):
            return

        def stop(number: int, frame: FrameType | None) -> None:
            with suppress(OSError):
                parent.stop_jobs()
            snakemakes_handler(number, frame)

        signal.signal(number, stop)

    def finish(self) -> None:
        """End a call in which all jobs succeeded. Print the outcome if the report is done, and any warnings."""
        if self.display:
            self.display.close()
        self.held.close()
        if markers.is_marked(self.plan.report, self.plan.paths):
            print(f"\n{format_outcome(self.plan, self.config_files)}", flush=True)
        else:
            self._print_warnings()

    def fail(self, snakemake_logs: Sequence[str] = ()) -> None:
        """End a call in which a job failed. Report whatever there is, since Snakemake runs no rule after a failure."""
        from voxmill.report.html import write_report

        if self.display:
            self.display.close()
        with self.held, exit_with_message():
            paths = self.plan.paths
            for name in self.plan.runs:
                paths.run(name).note_if_killed()
            if any(paths.run(name).record().has_started for name in self.plan.runs):
                markers.unmark_versions(self.plan.report, paths)
                save_best_model(self.plan, write_report(self.plan))
                print(f"\n{format_outcome(self.plan, self.config_files)}")
            else:
                self._print_warnings()
            errors = dict.fromkeys(map(printable, self._errors()))
            print("", *errors, sep="\n")
            advice = "Once that is mended, the" if errors else "The"
            print(f"Nothing is lost. {advice} same command carries on. Each job's messages are in {paths.logs}.")
            for file in snakemake_logs:
                print(f"Snakemake's own account is in {display_path(Path(file))}.")

    def _print_warnings(self) -> None:
        for warning in collect_warnings(self.plan):
            print(printable(f"Warning: {warning}"))

    def _errors(self) -> Iterator[str]:
        """Yield the first error of each job that failed in this call. Other jobs' lines may have buried them."""
        paths = self.plan.paths
        for job in self.plan.jobs.values():
            if job.id in self.done or paths.marker(job.id).exists():
                continue
            error = paths.logged_error(job.id)
            if error and paths.log(job.id).stat().st_mtime >= self.began:
                yield f"{job.label}: {error}"


def lock_experiment(paths: Paths) -> AbstractContextManager[None]:
    """Return the lock that lets only one call of Snakemake work on an experiment."""
    return locked(paths.lock, f"{paths.experiment} is in use by another call of snakemake")


def format_outcome(plan: Plan, config_files: Sequence[Path]) -> str:
    """Return the leaderboard as text, the outcome in plain words, any warnings, and where to look next."""
    # Cluster jobs read this module too, and need not wait for pandas.
    from voxmill.terminal.summary import format_applied, format_summary

    is_on_path = Path(PYTHON).parent in map(Path, os.get_exec_path())
    command = "voxmill" if is_on_path else display_path(Path(PYTHON).with_name("voxmill"))
    if plan.settings.model.source:
        return format_applied(plan, command)
    return format_summary(plan, mlflow_command=[command, "ui", *map(display_path, config_files)])


@contextmanager
def exit_with_message() -> Iterator[None]:
    """End the process with the message alone, for any error from within that the user can act on."""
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
