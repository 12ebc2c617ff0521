from voxmill.stages.execution import execute
from voxmill.stages.score import score

execute(score, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
