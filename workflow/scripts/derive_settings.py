from voxmill.stages.configure import configure
from voxmill.stages.execution import execute

execute(configure, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
