rule report:
    input:
        all_of("report"),


rule write_report:
    """Rank the runs, and write the report."""
    input:
        needs("report"),
    output:
        marker("report"),
    log:
        log_file("report"),
    conda:
        ENVIRONMENT
    threads: threads_of("report")
    resources:
        mem_mb=asked("report", "mem_mb"),
        runtime=asked("report", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("report"),
    script:
        "../scripts/job.py"
