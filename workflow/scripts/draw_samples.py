from voxmill.stages.execution import execute
from voxmill.stages.preview import preview

execute(preview, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
