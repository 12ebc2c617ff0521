rule train:
    input:
        all_of("train"),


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
    threads: threads_of("train")
    resources:
        mem_mb=asked("train", "mem_mb"),
        runtime=asked("train", "minutes"),
        gpu=gpus_of("train"),
        nodes=1,
    params:
        plan=PLAN,
        job=job_pattern("train"),
    script:
        "../scripts/job.py"


checkpoint promote_runs:
    """In halving, choose the runs that go on from a rung."""
    input:
        needs("promote"),
    output:
        marker("promote"),
    log:
        log_file("promote"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        plan=PLAN,
        job=job_pattern("promote"),
    script:
        "../scripts/job.py"


rule snapshots:
    input:
        all_of("snapshots"),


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
    threads: threads_of("snapshots")
    resources:
        mem_mb=asked("snapshots", "mem_mb"),
        runtime=asked("snapshots", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("snapshots"),
    script:
        "../scripts/job.py"
