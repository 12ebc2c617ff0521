rule predict:
    input:
        session.markers("predict"),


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
    threads: planned("predict", "threads")
    resources:
        mem_mb=planned("predict", "mem_mb"),
        runtime=planned("predict", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("predict"),
    script:
        "../scripts/job.py"


rule tune:
    input:
        session.markers("tune"),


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
    threads: planned("tune", "threads")
    resources:
        mem_mb=planned("tune", "mem_mb"),
        runtime=planned("tune", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("tune"),
    script:
        "../scripts/job.py"


rule segment:
    input:
        session.markers("segment"),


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
    threads: planned("segment", "threads")
    resources:
        mem_mb=planned("segment", "mem_mb"),
        runtime=planned("segment", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("segment"),
    script:
        "../scripts/job.py"


rule tabulate:
    input:
        session.markers("tabulate"),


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
    threads: planned("tabulate", "threads")
    resources:
        mem_mb=planned("tabulate", "mem_mb"),
        runtime=planned("tabulate", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("tabulate"),
    script:
        "../scripts/job.py"


rule score:
    input:
        session.markers("score"),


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
    threads: planned("score", "threads")
    resources:
        mem_mb=planned("score", "mem_mb"),
        runtime=planned("score", "minutes"),
    params:
        plan=PLAN,
        job=job_pattern("score"),
    script:
        "../scripts/job.py"
