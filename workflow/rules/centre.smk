rule sums:
    input:
        all_of("sums"),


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
    threads: threads_of("sums")
    resources:
        mem_mb=asked("sums", "mem_mb"),
        runtime=asked("sums", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("sums"),
    script:
        "../scripts/job.py"


rule centre:
    input:
        all_of("centre"),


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
    threads: threads_of("centre")
    resources:
        mem_mb=asked("centre", "mem_mb"),
        runtime=asked("centre", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("centre"),
    script:
        "../scripts/job.py"
