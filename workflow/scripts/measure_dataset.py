from voxmill.stages.execution import execute
from voxmill.stages.statistics import statistics

execute(statistics, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
