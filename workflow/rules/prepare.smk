rule prepare:
    input:
        all_of("prepare"),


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
        all_of("statistics"),


rule measure_dataset:
    """Check the labels of one dataset, and count them and its intensities."""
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
    """Print each derived setting with its reason, and the class balance."""
    input:
        all_of("configure"),
    log:
        str(session.plan.paths.log("configure")),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        python=PYTHON,
        plan=PLAN,
    shell:
        "{params.python:q} -m voxmill.pipeline.context {params.plan:q} | tee {log:q}"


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
