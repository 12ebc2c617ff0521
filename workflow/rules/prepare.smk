# From the user's files to all that training reads. These results are shared by runs and experiments, in results/.
# fmt: off


rule prepare:
    input: all_of("prepare")


rule prepare_array:
    """Read one array of a dataset, and write it as data/<role>-<key>.zarr. For events, only a toy needs this."""
    input: needs("prepare")
    output: marker("prepare")
    log: log_file("prepare")
    threads: threads_of("prepare")
    resources: **resources_of("prepare")
    conda: ENVIRONMENT
    script: "../scripts/prepare_array.py"


rule statistics:
    input: all_of("statistics")


rule measure_dataset:
    """Read a prepared dataset, check its labels, and write data/statistics-<key>.json."""
    input: needs("statistics")
    output: marker("statistics")
    log: log_file("statistics")
    threads: threads_of("statistics")
    resources: **resources_of("statistics")
    conda: ENVIRONMENT
    script: "../scripts/measure_dataset.py"


rule configure:
    """Read the derived settings, and print each with its reason."""
    input: all_of("configure")
    log: str(session.plan.paths.log("configure"))
    localrule: True
    conda: ENVIRONMENT
    script: "../scripts/explain_settings.py"


rule derive_settings:
    """Read the statistics, or the truths of events, and write data/configuration-<key>.json."""
    input: needs("configure")
    output: marker("configure")
    log: log_file("configure")
    threads: threads_of("configure")
    resources: **resources_of("configure")
    conda: ENVIRONMENT
    script: "../scripts/derive_settings.py"


rule targets:
    input: all_of("targets")


rule compute_targets:
    """Read the labels of one dataset, and write the task's targets as targets/<key>.zarr."""
    input: needs("targets")
    output: marker("targets")
    log: log_file("targets")
    threads: threads_of("targets")
    resources: **resources_of("targets")
    conda: ENVIRONMENT
    script: "../scripts/compute_targets.py"


rule sums:
    input: all_of("sums")


rule sum_images:
    """Read the images of one collection or one file of events, and write data/sums/<key>.npz."""
    input: needs("sums")
    output: marker("sums")
    log: log_file("sums")
    threads: threads_of("sums")
    resources: **resources_of("sums")
    conda: ENVIRONMENT
    script: "../scripts/sum_images.py"


rule centre:
    input: all_of("centre")


rule average_images:
    """Read those sums, and write the mean image of each input as data/mean-<key>.npz."""
    input: needs("centre")
    output: marker("centre")
    log: log_file("centre")
    threads: threads_of("centre")
    resources: **resources_of("centre")
    conda: ENVIRONMENT
    script: "../scripts/average_images.py"
