"""The stages of an experiment on events, in their order. `EventGraph` says which jobs each has, and what they need.

Planning imports this module, so each stage imports the code that does its work only when it runs.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from voxmill.events.readings import HitReading
from voxmill.pipeline.context import centre
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.stage import (
    BASE_MB,
    BATCHES_IN_TRAINER,
    CUDA_MB,
    TORCH_MB,
    VALUES_PER_MINUTE,
    ResourceEstimate,
    Stage,
    estimate_gpu_training,
    estimate_training,
    stage,
)
from voxmill.report.stages import draw_snapshots

if TYPE_CHECKING:
    from voxmill.events.context import EventContext
    from voxmill.events.plan import EventRun

# The memory for an event's truths and predictions, and how fast tables and images are worked through.
BYTES_PER_ROW = 400
ROWS_PER_MINUTE = 2e6
BYTES_PER_MINUTE = 5e9
# A hit takes the built-in network about as long as this many values of an image do.
VALUES_PER_HIT = 16


def _count_rows(run: "EventRun", job: Job) -> int:
    """Return the number of events in a job's dataset, or in all if it has none."""
    return sum(dataset.rows for dataset in run.datasets.values() if job.dataset in (dataset.name, ""))


def _values_per_event(run: "EventRun") -> int:
    """Return the size of an event for estimates, in values of an image. Each hit counts as `VALUES_PER_HIT`."""
    return sum(
        VALUES_PER_HIT * reading.usual_length if isinstance(reading, HitReading) else math.prod(reading.shape)
        for reading in run.readings.values()
    )


def _estimate_tables(run: "EventRun", job: Job) -> list[ResourceEstimate]:
    rows = _count_rows(run, job)
    return [ResourceEstimate(rows / ROWS_PER_MINUTE, TORCH_MB + rows * BYTES_PER_ROW // 2**20)]


def _estimate_sums(run: "EventRun", job: Job) -> list[ResourceEstimate]:
    item = run.datasets[job.dataset].items[job.item]
    mem_mb = BASE_MB + 2 * run.settings.training.centring_mib
    return [ResourceEstimate(item.rows * item.row_bytes / BYTES_PER_MINUTE, mem_mb)]


def _estimate_training(run: "EventRun", job: Job) -> list[ResourceEstimate]:
    values = _values_per_event(run)
    training = run.settings.training
    row_bytes = 4 * values + BYTES_PER_ROW
    data_bytes = _count_rows(run, job) * row_bytes
    if not training.asks_for_gpu:
        return [estimate_training(training, values, data_bytes)]
    return [estimate_gpu_training(training, training.batch * values, training.batch * row_bytes, row_bytes, data_bytes)]


def _estimate_prediction(run: "EventRun", job: Job) -> list[ResourceEstimate]:
    values = _values_per_event(run)
    training = run.settings.training
    all_values = _count_rows(run, job) * values
    if not training.asks_for_gpu:
        mem_mb = estimate_training(training, values, data_bytes=0).mem_mb + BASE_MB
        return [ResourceEstimate(all_values / VALUES_PER_MINUTE, mem_mb)]
    batches_mb = BATCHES_IN_TRAINER * training.samples_at_once * 4 * values // 2**20
    # Reading the events takes longer than a GPU does.
    return [ResourceEstimate(4 * all_values / BYTES_PER_MINUTE, BASE_MB + TORCH_MB + CUDA_MB + batches_mb)]


@stage(version=1, estimate=_estimate_tables)
def prepare(context: "EventContext") -> list[Path]:
    """Generate the events of a toy detector. The user's own files are read in place."""
    from voxmill.events.prepare import prepare

    return context.make_shared(prepare)


@stage(version=2, estimate=_estimate_tables)
def targets(context: "EventContext") -> list[Path]:
    """Check the truths of one dataset, and store them."""
    from voxmill.events.prepare import targets

    return context.make_shared(targets)


@stage(version=1, estimate=_estimate_tables)
def configure(context: "EventContext") -> list[Path]:
    """Derive the settings that follow from the truths of the training events."""
    from voxmill.events.prepare import configure

    return context.make_shared(configure)


@stage(version=1, estimate=_estimate_sums)
def sums(context: "EventContext") -> list[Path]:
    """Add up one input's images in one file to subtract their mean, or its hits to standardise them."""
    from voxmill.events.prepare import sums

    return context.make_shared(sums)


@stage(version=1, estimate=_estimate_tables, on_request=True, after_divergence=True)
def preview(context: "EventContext") -> list[Path]:
    """Draw a run's first events as the network will get them."""
    from voxmill.events.plots import preview

    return preview(context)


@stage(version=3, estimate=_estimate_training, gpus="all", after_divergence=True)
def train(context: "EventContext") -> list[Path]:
    """Bring a run to its iteration, from its newest checkpoint if it has one."""
    from voxmill.training.job import train_run

    return train_run(context)


@stage(version=1, after_divergence=True)
def snapshots(context: "EventContext") -> list[Path]:
    """Draw a run's snapshots."""
    from voxmill.events.plots import drawing

    return draw_snapshots(context, drawing)


@stage(version=1, estimate=_estimate_prediction, gpus="one", outdates=("tabulate",))
def predict(context: "EventContext") -> list[Path]:
    """Apply a run's best weights to one dataset."""
    from voxmill.events.predict import predict_dataset
    from voxmill.training.devices import prediction_device
    from voxmill.training.saved_model import SavedModel

    model = SavedModel.load_in_experiment(context.folder.model_file, context.run)
    draft = context.phases.draft
    with prediction_device(context.run.settings.training.device, context.threads) as device:
        predict_dataset(model, context.dataset, context.folder, draft, device)
    return context.deliver({draft: context.folder.predictions(context.dataset.name)})


@stage(version=2, estimate=_estimate_tables)
def tune(context: "EventContext") -> list[Path]:
    """Calibrate a run's uncertainties on the validation events, and store that in its model."""
    from voxmill.events.predict import calibrate
    from voxmill.training.saved_model import SavedModel

    model = SavedModel.load(context.folder.model_file, trust_code=True)
    datasets = context.run.of_splits("validation")
    # Scores are of the model that they were taken with.
    context.folder.metrics_file.unlink(missing_ok=True)
    calibrate(model, context.settings.task, datasets, context.stored("truth", *datasets), context.folder).save()
    context.folder.update_config(context.settings, "task")
    return [context.folder.decoder_file]


@stage(version=1, estimate=_estimate_tables)
def tabulate(context: "EventContext") -> list[Path]:
    """Write one dataset's predictions as a table, beside the ids and truths of its events."""
    from voxmill.events.table import tabulate_dataset

    settings = context.settings
    suffixes = (".csv", ".h5") if settings.prediction.export else (".csv",)
    return context.deliver(
        tabulate_dataset(settings.task, context.dataset, context.folder, context.phases.draft, suffixes)
    )


@stage(version=2, estimate=_estimate_tables)
def score(context: "EventContext") -> list[Path]:
    """Score a run on every dataset with truths that it did not train on, and draw how each head did."""
    from voxmill.events.score import score_results
    from voxmill.report.verdict import check_learning

    datasets = [dataset for dataset in context.run.datasets.values() if dataset.split in ("validation", "test")]
    outcome = score_results(context.settings.task, datasets, context.stored, context.folder)
    check_learning(context, outcome)
    context.folder.update_config(context.settings, "datasets", "task")
    return outcome.files


STAGES: tuple[Stage, ...] = (
    prepare,
    targets,
    configure,
    sums,
    centre,
    preview,
    train,
    snapshots,
    predict,
    tune,
    tabulate,
    score,
)
