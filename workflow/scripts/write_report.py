from voxmill.job import run_snakemake_job
from voxmill.report.stages import report

if __name__ == "__main__":
    run_snakemake_job(snakemake, report)
