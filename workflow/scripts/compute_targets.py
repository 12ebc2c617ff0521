from voxmill.events.stages import targets as for_events
from voxmill.images.stages import targets as for_images
from voxmill.job import run_snakemake_job

if __name__ == "__main__":
    run_snakemake_job(snakemake, for_images, for_events)
