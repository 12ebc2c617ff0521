rule targets:
    input:
        all_of("targets"),


rule compute_targets:
    """Precompute the targets of one dataset, for all runs that share them."""
    input:
        needs("targets"),
    output:
        marker("targets"),
    log:
        log_file("targets"),
    conda:
        ENVIRONMENT
    threads: threads_of("targets")
    resources:
        mem_mb=asked("targets", "mem_mb"),
        runtime=asked("targets", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("targets"),
    script:
        "../scripts/job.py"


rule preview:
    input:
        all_of("preview"),


rule draw_samples:
    """Draw the first augmented samples of one run. Nothing else needs this."""
    input:
        needs("preview"),
    output:
        marker("preview"),
    log:
        log_file("preview"),
    conda:
        ENVIRONMENT
    threads: threads_of("preview")
    resources:
        mem_mb=asked("preview", "mem_mb"),
        runtime=asked("preview", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("preview"),
    script:
        "../scripts/job.py"
