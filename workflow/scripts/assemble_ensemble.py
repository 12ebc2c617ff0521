from voxmill.images.stages import assemble
from voxmill.job import run_snakemake_job

if __name__ == "__main__":
    run_snakemake_job(snakemake, assemble)
