from voxmill.events.stages import train as for_events
from voxmill.images.stages import train as for_images
from voxmill.job import run_snakemake_job

# Data workers import this file again where processes are spawned, as on macOS.
if __name__ == "__main__":
    run_snakemake_job(snakemake, for_images, for_events)
