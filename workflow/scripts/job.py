import atexit
import gc

from voxmill.pipeline.runner import run_job
from voxmill.pipeline.watchdog import ignore_closed_pipes

# Data workers import this file again where processes are spawned, as on macOS.
if __name__ == "__main__":
    # With torch, Python's last search for garbage would take longer than many a job.
    atexit.register(gc.freeze)
    ignore_closed_pipes()
    params, minutes = snakemake.params, snakemake.resources.get("runtime")
    run_job(params.plan, params.job, snakemake.log[0], snakemake.threads, minutes)
