rule train:
    input:
        session.markers("train"),


rule train_run:
    """Bring one run to its iteration, from its newest checkpoint."""
    input:
        needs("train"),
    output:
        marker("train"),
    log:
        log_file("train"),
    conda:
        ENVIRONMENT
    threads: planned("train", "threads")
    resources:
        mem_mb=planned("train", "mem_mb"),
        runtime=planned("train", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("train"),
    script:
        "../scripts/job.py"


rule snapshots:
    input:
        session.markers("snapshots"),


rule export_snapshots:
    """Draw the snapshots of one run."""
    input:
        needs("snapshots"),
    output:
        marker("snapshots"),
    log:
        log_file("snapshots"),
    conda:
        ENVIRONMENT
    threads: planned("snapshots", "threads")
    resources:
        mem_mb=planned("snapshots", "mem_mb"),
        runtime=planned("snapshots", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("snapshots"),
    script:
        "../scripts/job.py"
