from voxmill.stages.execution import execute
from voxmill.stages.train import train

# Data workers import this file again where processes are spawned, as on macOS.
if __name__ == "__main__":
    execute(train, snakemake.params.plan, snakemake.wildcards.job, snakemake.log[0], snakemake.threads)
