from voxmill.stages.execution import execute
from voxmill.stages.prepare import prepare

execute(prepare, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
