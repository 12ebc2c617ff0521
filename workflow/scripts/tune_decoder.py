from voxmill.stages.execution import execute
from voxmill.stages.tune import tune

execute(tune, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
