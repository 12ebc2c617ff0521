# From a run's model to its scores. Paths are within the run's folder, results/<name>/runs/<run>/.
# fmt: off


rule adopt:
    input: all_of("adopt")


rule adopt_model:
    """Read the finished model that `model.from` names, and write it as model.pt, in place of training one."""
    input: needs("adopt")
    output: marker("adopt")
    log: log_file("adopt")
    localrule: True
    conda: ENVIRONMENT
    script: "../scripts/adopt_model.py"


rule assemble:
    input: all_of("assemble")


rule assemble_ensemble:
    """Read the model.pt of each fold or seed of the best point, and write them as one into the ensemble's folder."""
    input: needs("assemble")
    output: marker("assemble")
    log: log_file("assemble")
    threads: threads_of("assemble")
    resources: **resources_of("assemble")
    conda: ENVIRONMENT
    script: "../scripts/assemble_ensemble.py"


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
    """Read a prediction and decoder.json, and write the segmentation beside it, with tables of its objects."""
    input: needs("segment")
    output: marker("segment")
    log: log_file("segment")
    threads: threads_of("segment")
    resources: **resources_of("segment")
    conda: ENVIRONMENT
    script: "../scripts/segment_dataset.py"


rule agglomerate:
    input: all_of("agglomerate")


rule agglomerate_fragments:
    """Read kept fragments and their graph, and write a segmentation beside them for each further threshold."""
    input: needs("agglomerate")
    output: marker("agglomerate")
    log: log_file("agglomerate")
    threads: threads_of("agglomerate")
    resources: **resources_of("agglomerate")
    conda: ENVIRONMENT
    script: "../scripts/agglomerate_fragments.py"


rule discard:
    input: all_of("discard")


rule discard_prediction:
    """Delete the prediction in predictions/<dataset>.zarr, once it is segmented."""
    input: needs("discard")
    output: marker("discard")
    log: log_file("discard")
    threads: threads_of("discard")
    resources: **resources_of("discard")
    conda: ENVIRONMENT
    script: "../scripts/discard_prediction.py"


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


rule review:
    input: all_of("review")


rule review_labels:
    """Read the results and the labels of all folds, and write label_review.csv and label_review.png."""
    input: needs("review")
    output: marker("review")
    log: log_file("review")
    threads: threads_of("review")
    resources: **resources_of("review")
    conda: ENVIRONMENT
    script: "../scripts/review_labels.py"
