from voxmill.stages.execution import execute
from voxmill.stages.predict import predict

execute(predict, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
