# The terminal shows voxmill's progress in place of Snakemake's account of each job. That account stays whole in
# Snakemake's log file, and `--verbose` shows it. Whatever is not known to be routine is still shown.

import logging
import re

from snakemake.logging import logger
from snakemake.settings.enums import Quietness
from snakemake_interface_logger_plugins.common import LogEvent

ROUTINE_EVENTS = (
    LogEvent.WORKFLOW_STARTED,
    LogEvent.RUN_INFO,
    LogEvent.RESOURCES_INFO,
    LogEvent.JOB_STARTED,
    LogEvent.JOB_FINISHED,
    LogEvent.PROGRESS,
)
ROUTINE_MESSAGES = re.compile(
    r"Building DAG|Using shell|Conda environments: ignored|Select jobs|Activating conda|Updating (job|checkpoint)"
    r"|Touching|Complete log|Elapsed time|Shutting down|Job \d+ has been submitted|Cleaning up SLURM"
    r"|Job failed, going on|Removing output files of failed job"
)
# The last lines of a failed call say more than these.
FINAL_ERRORS = re.compile(r"Exiting because a job execution failed|WorkflowError:\s+At least one job did not complete")
# This only says that one of voxmill's scripts has ended with an error.
FAILED_SCRIPT = re.compile(rf'RuleException:\s+CalledProcessError in file "?{re.escape(str(project.ROOT/ "workflow"))}')


class Terminal(logging.Handler):
    """Takes the place of Snakemake's handler for the terminal, and tells the session's display of each job."""

    def __init__(self, usual):
        super().__init__()
        self.usual = usual
        self.has_started = False
        self.jobs = {}
        self.failures_shown = set()

    @property
    def is_condensed(self):
        """Whether this call runs jobs. Snakemake tells that only after it has announced its start."""
        return self.has_started and not (workflow.dryrun or workflow.touch or workflow.execution_settings.no_hooks)

    def emit(self, record):
        try:
            self.show(record)
        except Exception:
            # This runs within Snakemake's scheduler, which must go on.
            self.handleError(record)

    def show(self, record):
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED:
            self.has_started = True
        if not self.is_condensed:
            # voxmill has refused any other use of the file system by now.
            if not str(record.msg).startswith("Assuming unrestricted shared filesystem"):
                self.usual.handle(record)
        elif self.follow(record, event) and self.usual.filter(record):
            if text := self.usual.format(record):
                session.say(text)
            if text.startswith("Nothing to be done"):
                session.finish()

    def follow(self, record, event):
        """Pass on what a record says of a job, and return whether the user should read it too."""
        display = session.display
        if display and event == LogEvent.JOB_INFO:
            job = session.job_of_outputs(record.output)
            if not job:
                # The user's own rules are announced as usual. Those that only name a stage have no output.
                return bool(record.output)
            if not display.is_expected(job):
                # At the start, and after each rung of halving.
                display.expect(
                    filter(None, (session.job_of_outputs(job.output) for job in workflow.dag.needrun_jobs()))
                )
            self.jobs[record.jobid] = job
            self.failures_shown.discard(record.jobid)
            display.job_started(job)
            return False
        if event == LogEvent.JOB_FINISHED and record.job_id in self.jobs:
            display.job_finished(self.jobs.pop(record.job_id))
        if event == LogEvent.JOB_ERROR and record.jobid in self.jobs:
            # Snakemake repeats each error at the end.
            is_new = record.jobid not in self.failures_shown
            self.failures_shown.add(record.jobid)
            return is_new and not display.job_failed(self.jobs[record.jobid])
        text = str(record.msg)
        if record.levelno >= logging.ERROR:
            return not (FINAL_ERRORS.match(text) or FAILED_SCRIPT.match(text))
        return event not in ROUTINE_EVENTS and not ROUTINE_MESSAGES.match(text)


def replace_terminal_handler():
    """Return the handler that now writes to the terminal, unless the user has asked for Snakemake's or a plugin's."""
    usual = next((handler for handler in logger.handlers if handler.name == "DefaultStreamHandler"), None)
    if not usual or not workflow.is_main_process or workflow.output_settings.verbose:
        return None
    terminal = Terminal(usual)
    logger.removeHandler(usual)
    logger.addHandler(terminal)
    return terminal


def shows_progress():
    quiet = set(workflow.output_settings.quiet or ())
    return bool(terminal and terminal.is_condensed) and not quiet & {Quietness.ALL, Quietness.PROGRESS}


terminal = replace_terminal_handler()
