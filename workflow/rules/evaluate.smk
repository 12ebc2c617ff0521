rule predict:
    input:
        all_of("predict"),


rule predict_dataset:
    """Apply the best weights of one run to one dataset."""
    input:
        needs("predict"),
    output:
        marker("predict"),
    log:
        log_file("predict"),
    conda:
        ENVIRONMENT
    threads: threads_of("predict")
    resources:
        mem_mb=asked("predict", "mem_mb"),
        runtime=asked("predict", "minutes"),
        gpu=gpus_of("predict"),
        nodes=1,
    params:
        plan=PLAN,
        job=job_pattern("predict"),
    script:
        "../scripts/job.py"


rule tune:
    input:
        all_of("tune"),


rule tune_decoder:
    """Choose the decoder of one run, or calibrate its uncertainties, on the validation data."""
    input:
        needs("tune"),
    output:
        marker("tune"),
    log:
        log_file("tune"),
    conda:
        ENVIRONMENT
    threads: threads_of("tune")
    resources:
        mem_mb=asked("tune", "mem_mb"),
        runtime=asked("tune", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("tune"),
    script:
        "../scripts/job.py"


rule segment:
    input:
        all_of("segment"),


rule segment_dataset:
    """Decode one prediction."""
    input:
        needs("segment"),
    output:
        marker("segment"),
    log:
        log_file("segment"),
    conda:
        ENVIRONMENT
    threads: threads_of("segment")
    resources:
        mem_mb=asked("segment", "mem_mb"),
        runtime=asked("segment", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("segment"),
    script:
        "../scripts/job.py"


rule add_scale:
    """Fill blocks of a coarser scale of a large prediction or segmentation."""
    input:
        needs("scales"),
    output:
        marker("scales"),
    log:
        log_file("scales"),
    conda:
        ENVIRONMENT
    threads: threads_of("scales")
    resources:
        mem_mb=asked("scales", "mem_mb"),
        runtime=asked("scales", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("scales"),
    script:
        "../scripts/job.py"


rule export:
    input:
        all_of("export"),


rule export_dataset:
    """Write the results of one dataset in other formats."""
    input:
        needs("export"),
    output:
        marker("export"),
    log:
        log_file("export"),
    conda:
        ENVIRONMENT
    threads: threads_of("export")
    resources:
        mem_mb=asked("export", "mem_mb"),
        runtime=asked("export", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("export"),
    script:
        "../scripts/job.py"


rule tabulate:
    input:
        all_of("tabulate"),


rule tabulate_events:
    """Write the predictions for one dataset of events beside their truths."""
    input:
        needs("tabulate"),
    output:
        marker("tabulate"),
    log:
        log_file("tabulate"),
    conda:
        ENVIRONMENT
    threads: threads_of("tabulate")
    resources:
        mem_mb=asked("tabulate", "mem_mb"),
        runtime=asked("tabulate", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("tabulate"),
    script:
        "../scripts/job.py"


rule score:
    input:
        all_of("score"),


rule score_run:
    """Score the results of one run, and draw them."""
    input:
        needs("score"),
    output:
        marker("score"),
    log:
        log_file("score"),
    conda:
        ENVIRONMENT
    threads: threads_of("score")
    resources:
        mem_mb=asked("score", "mem_mb"),
        runtime=asked("score", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("score"),
    script:
        "../scripts/job.py"
