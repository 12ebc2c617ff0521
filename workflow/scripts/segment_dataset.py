from voxmill.stages.execution import execute
from voxmill.stages.segment import segment

execute(segment, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
