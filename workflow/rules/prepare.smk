rule prepare:
    input:
        session.markers("prepare"),


rule prepare_array:
    """Copy one array into chunked OME-Zarr, with its voxel size and offset; or generate toy events."""
    input:
        needs("prepare"),
    output:
        marker("prepare"),
    log:
        log_file("prepare"),
    conda:
        ENVIRONMENT
    threads: threads_of("prepare")
    resources:
        mem_mb=asked("prepare", "mem_mb"),
        runtime=asked("prepare", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("prepare"),
    script:
        "../scripts/job.py"


rule statistics:
    input:
        session.markers("statistics"),


rule measure_dataset:
    """Count the labels and the intensities of one dataset."""
    input:
        needs("statistics"),
    output:
        marker("statistics"),
    log:
        log_file("statistics"),
    conda:
        ENVIRONMENT
    threads: threads_of("statistics")
    resources:
        mem_mb=asked("statistics", "mem_mb"),
        runtime=asked("statistics", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("statistics"),
    script:
        "../scripts/job.py"


rule configure:
    input:
        session.markers("configure"),


rule derive_settings:
    """Merge the statistics, and fill in the settings that are left to the data."""
    input:
        needs("configure"),
    output:
        marker("configure"),
    log:
        log_file("configure"),
    conda:
        ENVIRONMENT
    threads: threads_of("configure")
    resources:
        mem_mb=asked("configure", "mem_mb"),
        runtime=asked("configure", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("configure"),
    script:
        "../scripts/job.py"
