# The plan, and how a rule looks itself up in it. The wildcard `job` is a job's name in the plan.
#
# A rule's only output is a small marker, since Snakemake deletes outputs when a job starts or fails. Its docstring
# names the files that it really reads and writes.

import shlex
import sys
import traceback
from pathlib import Path

from snakemake_interface_executor_plugins.settings import DeploymentMethod, SharedFSUsage

from voxmill import project
from voxmill.job import PLAN_VARIABLE
from voxmill.pipeline import cluster, watchdog
from voxmill.credentials import masked_settings, scrubbed
from voxmill.pipeline.presets import Execution
from voxmill.session import PYTHON, Session
from voxmill.pipeline.watchdog import ignore_closed_pipes

# Snakemake puts this path into shell commands as it is, and it may hold spaces.
sys.executable = shlex.quote(PYTHON)


def keep_credentials_from_snakemake():
    """It logs its command line, writes the config into each job's script, and passes --config on to cluster jobs."""
    settings = workflow.config_settings
    config.update(masked_settings(config))
    settings.config = masked_settings(settings.config)
    settings.overwrite_config = masked_settings(settings.overwrite_config)
    settings.config_args = [scrubbed(argument) for argument in settings.config_args or ()]
    sys.argv[:] = map(scrubbed, sys.argv)


def find_execution():
    """Snakemake tells a workflow its executor only after it has read the Snakefile, and in a dry run not at all."""
    uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "args_to_api" and "executor_plugin" in frame.f_locals:
            return Execution(not frame.f_locals["executor_plugin"].common_settings.local_exec, uses_conda)
    # Without its command line, the sign is a limit on the number of jobs, which all cluster executors need.
    return Execution(workflow.resource_settings.nodes is not None, uses_conda)


if workflow.is_main_process:
    ignore_closed_pipes()
    is_shared = SharedFSUsage.INPUT_OUTPUT in workflow.storage_settings.shared_fs_usage
    if not is_shared or workflow.storage_settings.default_storage_provider:
        sys.exit(cluster.NOT_SHARED)
    session = Session.begin(workflow.overwrite_configfiles, workflow.config_settings.config, find_execution())
    print(session.plan.preset_note, file=sys.stderr)
    # Each cluster job would open the config again, and fail on one that is being edited. They need only the plan.
    workflow.config_settings.configfiles = []
    keep_credentials_from_snakemake()
    if slurm_plugin := sys.modules.get("snakemake_executor_plugin_slurm"):
        cluster.retry_preempted_jobs(slurm_plugin)
else:
    session = Session.rejoin()

ENVIRONMENT = project.conda_environment(session.plan.settings.environment)


envvars:
    PLAN_VARIABLE,
    watchdog.PARENT_VARIABLE,


def start_session():
    jobs = session.jobs_of_markers(output for job in workflow.dag.needrun_jobs() for output in job.output)
    session.start(jobs, on_cluster=workflow.non_local_exec, shows_progress=shows_progress())
    if not workflow.non_local_exec and not workflow.deployment_settings.deployment_method:
        # Snakemake calls this in place of Python. It hands each script to a process that has the libraries loaded.
        sys.executable = session.warm_python(jobs)


stages_with_rules = set()


def stages_without_rules():
    return [stage.name for stage in session.plan.modality.stages if stage.name not in stages_with_rules]


def marker(stage):
    stages_with_rules.add(stage)
    return str(session.plan.paths.marker(stage + "/{job}"))


def log_file(stage):
    return str(session.plan.paths.log(stage + "/{job}"))


def inputs_of(job):
    if promotion := session.undecided(job):
        # This makes Snakemake run that job first, and then ask again.
        checkpoints.promote_runs.get(job=promotion.name)
    return session.needs(job)


def needs(stage):
    """The markers that a job waits for. Keys decide what is stale, and never the times of files."""
    return lambda wildcards: ancient(inputs_of(session.job(stage, wildcards.job)))


def all_of(stage):
    """The markers of all jobs of a stage."""
    return lambda wildcards: inputs_of(session.target(stage))


def threads_of(stage):
    return lambda wildcards: session.job(stage, wildcards.job).threads


def resources_of(stage, gpu=False):
    """What a job asks a cluster for. The stage's declaration has the estimate."""
    resources = {
        "mem_mb": lambda wildcards, attempt: session.resources(stage, wildcards.job, attempt).mem_mb,
        "runtime": lambda wildcards, attempt: session.resources(stage, wildcards.job, attempt).minutes,
    }
    if gpu:
        resources |= {"gpu": lambda wildcards: session.job(stage, wildcards.job).gpus, "nodes": 1}
    return resources
