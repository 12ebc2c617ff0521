rule sums:
    input:
        session.markers("sums"),


rule sum_images:
    """Add up the images of one file of events, or of one collection."""
    input:
        needs("sums"),
    output:
        marker("sums"),
    log:
        log_file("sums"),
    conda:
        ENVIRONMENT
    threads: planned("sums", "threads")
    resources:
        mem_mb=planned("sums", "mem_mb"),
        runtime=planned("sums", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("sums"),
    script:
        "../scripts/job.py"


rule centre:
    input:
        session.markers("centre"),


rule average_images:
    """Merge those sums into the mean image of each input."""
    input:
        needs("centre"),
    output:
        marker("centre"),
    log:
        log_file("centre"),
    conda:
        ENVIRONMENT
    threads: planned("centre", "threads")
    resources:
        mem_mb=planned("centre", "mem_mb"),
        runtime=planned("centre", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("centre"),
    script:
        "../scripts/job.py"
