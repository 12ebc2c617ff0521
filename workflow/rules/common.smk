# The plan, and how a rule looks itself up in it. The wildcard `job` is a job's name in the plan.

import shlex
import sys
from pathlib import Path

from voxmill import caller, project
from voxmill.session import PLAN_VARIABLE, PYTHON, Session

# Snakemake puts this path into shell commands as it is, and it may hold spaces.
sys.executable = shlex.quote(PYTHON)

if workflow.is_main_process:
    session = Session.begin(workflow.overwrite_configfiles, workflow.config_settings.config)
    # Each cluster job would open the config again, and fail on one that is being edited. They need only the plan.
    workflow.config_settings.configfiles = []
else:
    session = Session.rejoin()

PLAN = str(session.plan_file)
ENVIRONMENT = project.conda_environment(session.plan.settings.environment)


envvars:
    PLAN_VARIABLE,
    caller.VARIABLE,


def job_pattern(stage):
    return Path(stage, "{job}").as_posix()


def marker(stage):
    return str(session.plan.paths.marker(job_pattern(stage)))


def log_file(stage):
    return str(session.plan.paths.log(job_pattern(stage)))


def inputs_of(job):
    if promotion := session.undecided(job):
        # This makes Snakemake run that job first, and then ask again.
        checkpoints.promote_runs.get(job=promotion.name)
    return session.needs(job)


def needs(stage):
    """Keys decide what is stale, never the times of files."""
    return lambda wildcards: ancient(inputs_of(session.job(stage, wildcards.job)))


def all_of(stage):
    return lambda wildcards: inputs_of(session.target(stage))


def threads_of(stage):
    return lambda wildcards: session.job(stage, wildcards.job).threads


def gpus_of(stage):
    return lambda wildcards: session.job(stage, wildcards.job).gpus


def asked(stage, resource):
    return lambda wildcards, attempt: getattr(session.resources(stage, wildcards.job, attempt), resource)
