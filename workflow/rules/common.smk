"""The plan, and how a rule looks itself up in it. The wildcard `job` is a job's name in the plan."""

from voxmill import project
from voxmill.session import PLAN_VARIABLE, Session

if workflow.is_main_process:
    session = Session.begin(workflow.overwrite_configfiles, workflow.config_settings.config)
else:
    session = Session.rejoin()

PLAN = str(session.plan_file)
ENVIRONMENT = project.conda_environment(session.plan.settings.environment)


envvars:
    PLAN_VARIABLE,


def marker(stage):
    return str(session.plan.paths.marker(stage + "/{job}"))


def log_file(stage):
    return str(session.plan.paths.log(stage + "/{job}"))


def needs(stage):
    """Keys decide what is stale, never the times of files."""
    return lambda wildcards: ancient(session.needs(session.job(stage, wildcards.job)))


def planned(stage, resource):
    return lambda wildcards: getattr(session.job(stage, wildcards.job), resource)
