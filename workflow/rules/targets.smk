rule targets:
    input:
        session.markers("targets"),


rule compute_targets:
    """Precompute the targets of one item, for all runs that share them."""
    input:
        needs("targets"),
    output:
        marker("targets"),
    log:
        log_file("targets"),
    conda:
        ENVIRONMENT
    threads: planned("targets", "threads")
    resources:
        mem_mb=planned("targets", "mem_mb"),
        runtime=planned("targets", "minutes"),
    params:
        plan=PLAN,
    script:
        "../scripts/compute_targets.py"
