from voxmill.stages.execution import execute

# Data workers import this file again where processes are spawned, as on macOS.
if __name__ == "__main__":
    params, minutes = snakemake.params, snakemake.resources.get("runtime")
    execute(params.plan, params.job, snakemake.log[0], snakemake.threads, minutes)
