from voxmill.stages.execution import execute
from voxmill.stages.targets import targets

execute(targets, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
