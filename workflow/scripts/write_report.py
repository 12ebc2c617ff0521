from voxmill.stages.execution import execute
from voxmill.stages.report import report

execute(report, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
