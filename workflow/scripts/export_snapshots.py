from voxmill.stages.execution import execute
from voxmill.stages.snapshots import snapshots

execute(snapshots, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
