# From a run's model to its scores. Paths are within the run's folder, results/<name>/runs/<run>/.
# fmt: off


rule predict:
    input: all_of("predict")


rule predict_dataset:
    """Read model.pt and one dataset, and write the prediction into predictions/<dataset>.zarr."""
    input: needs("predict")
    output: marker("predict")
    log: log_file("predict")
    threads: threads_of("predict")
    resources: **resources_of("predict", gpu=True)
    conda: ENVIRONMENT
    script: "../scripts/predict_dataset.py"


rule tune:
    input: all_of("tune")


rule tune_decoder:
    """Read the predictions for validation data. Write the best decoder or calibration to decoder.json and model.pt."""
    input: needs("tune")
    output: marker("tune")
    log: log_file("tune")
    threads: threads_of("tune")
    resources: **resources_of("tune")
    conda: ENVIRONMENT
    script: "../scripts/tune_decoder.py"


rule segment:
    input: all_of("segment")


rule segment_dataset:
    """Read a prediction and decoder.json, and write the segmentation beside it, with a table of its objects."""
    input: needs("segment")
    output: marker("segment")
    log: log_file("segment")
    threads: threads_of("segment")
    resources: **resources_of("segment")
    conda: ENVIRONMENT
    script: "../scripts/segment_dataset.py"


rule add_scale:
    """Read one scale of a large prediction or segmentation in progress, and write blocks of the next coarser."""
    input: needs("scales")
    output: marker("scales")
    log: log_file("scales")
    threads: threads_of("scales")
    resources: **resources_of("scales")
    conda: ENVIRONMENT
    script: "../scripts/add_scale.py"


rule export:
    input: all_of("export")


rule export_dataset:
    """Read predictions/<dataset>.zarr, and write it in other formats, such as predictions/<dataset>.tif."""
    input: needs("export")
    output: marker("export")
    log: log_file("export")
    threads: threads_of("export")
    resources: **resources_of("export")
    conda: ENVIRONMENT
    script: "../scripts/export_dataset.py"


rule tabulate:
    input: all_of("tabulate")


rule tabulate_events:
    """Read a prediction for events and their own tables, and write predictions/<dataset>.csv."""
    input: needs("tabulate")
    output: marker("tabulate")
    log: log_file("tabulate")
    threads: threads_of("tabulate")
    resources: **resources_of("tabulate")
    conda: ENVIRONMENT
    script: "../scripts/tabulate_events.py"


rule score:
    input: all_of("score")


rule score_run:
    """Read the results and the truths of all datasets, and write metrics.json, overlays/ and worst/."""
    input: needs("score")
    output: marker("score")
    log: log_file("score")
    threads: threads_of("score")
    resources: **resources_of("score")
    conda: ENVIRONMENT
    script: "../scripts/score_run.py"
