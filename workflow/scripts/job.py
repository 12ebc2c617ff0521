from voxmill.stages.execution import execute

# Data workers import this file again where processes are spawned, as on macOS.
if __name__ == "__main__":
    execute(snakemake.params.plan, snakemake.params.job, snakemake.log[0], snakemake.threads)
