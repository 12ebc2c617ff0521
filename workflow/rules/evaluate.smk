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
    script:
        "../scripts/predict_dataset.py"


rule tune:
    input:
        session.markers("tune"),


rule tune_decoder:
    """Choose the decoder of one run on the validation data."""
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
    script:
        "../scripts/tune_decoder.py"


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
    script:
        "../scripts/segment_dataset.py"


rule score:
    input:
        session.markers("score"),


rule score_run:
    """Score the segmentations of one run, and draw them."""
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
    script:
        "../scripts/score_run.py"
