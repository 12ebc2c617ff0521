from voxmill.stages.execution import execute
from voxmill.stages.train import train

execute(train, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
