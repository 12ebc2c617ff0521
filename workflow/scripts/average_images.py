from voxmill.job import run_snakemake_job
from voxmill.pipeline.context import centre

if __name__ == "__main__":
    run_snakemake_job(snakemake, centre)
