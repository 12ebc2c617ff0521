# Training. Paths are within the run's folder, results/<name>/runs/<run>/, unless they start with <name>/.
# fmt: off


rule preview:
    input: all_of("preview")


rule draw_samples:
    """Read the data and targets, and write the first samples as <name>/previews/<run>.png. Nothing needs this."""
    input: needs("preview")
    output: marker("preview")
    log: log_file("preview")
    threads: threads_of("preview")
    resources: **resources_of("preview")
    conda: ENVIRONMENT
    script: "../scripts/draw_samples.py"


rule train:
    input: all_of("train")


rule train_run:
    """Read the data, the targets and any checkpoint. Write checkpoints/, history.csv, snapshots.zarr and model.pt."""
    input: needs("train")
    output: marker("train")
    log: log_file("train")
    threads: threads_of("train")
    resources: **resources_of("train", gpu=True)
    conda: ENVIRONMENT
    script: "../scripts/train_run.py"


checkpoint promote_runs:
    """Read the runs' validation scores at a rung, and write which go on; or at the end, which is the best."""
    input: needs("promote")
    output: marker("promote")
    log: log_file("promote")
    localrule: True
    conda: ENVIRONMENT
    script: "../scripts/promote_runs.py"


rule snapshots:
    input: all_of("snapshots")


rule export_snapshots:
    """Read snapshots.zarr, and write snapshots/<iteration>.png."""
    input: needs("snapshots")
    output: marker("snapshots")
    log: log_file("snapshots")
    threads: threads_of("snapshots")
    resources: **resources_of("snapshots")
    conda: ENVIRONMENT
    script: "../scripts/export_snapshots.py"
