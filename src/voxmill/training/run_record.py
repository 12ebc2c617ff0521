"""What a training writes into its run's folder when it starts, and however it ends."""

import logging
import platform
import time
import uuid
from dataclasses import replace
from importlib import metadata
from typing import Any

from voxmill.config.validation import as_data
from voxmill.errors import Interrupted
from voxmill.files import remove_partials, write_json
from voxmill.metrics.scorer import Scores
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.presets import remember_preset
from voxmill.pipeline.runner import describe_error
from voxmill.training import timing
from voxmill.training.build import TrainingComponents
from voxmill.training.callback import Diverged
from voxmill.training.saved_model import SavedModel
from voxmill.training.snapshots import Sample

RECORDED_PACKAGES = ("voxmill", "torch", "numpy", "numba", "scipy", "zarr", "mwatershed", "snakemake")
MOST_PLACES_NAMED = 8

log = logging.getLogger(__name__)


def record_start(context: JobContext, components: TrainingComponents) -> None:
    """Write the run's config and record, and remove what an earlier training has left that no longer holds."""
    folder = context.folder
    run = context.run
    for caution in components.cautions:
        log.warning("%s", caution)
    for place in (folder.path, folder.checkpoints, folder.snapshots):
        remove_partials(place)
    # Scores are of the weights that they were taken with.
    folder.metrics_file.unlink(missing_ok=True)
    remember_preset(context.settings, context.plan.paths)
    folder.write_config(as_data(context.settings))
    init_from = context.settings.training.init_from
    earlier = folder.record()
    record = replace(
        earlier,
        id=earlier.id or uuid.uuid4().hex,
        key=run.key,
        state="training",
        started_at=earlier.started_at if earlier.has_started else time.time(),
        ended_at=None,
        reason=None,
        learnt_nothing=None,
        swept=run.swept,
        changeable=[name for name in context.settings.unkeyed() if name not in run.swept],
        # A run keeps the values that it began with, even if they would now be derived otherwise.
        derived=context.configuration["derived"] | earlier.derived,
        init_from={"path": init_from.path, "identity": run.initial.identity} if init_from and run.initial else None,
        data={name: {"split": dataset.split, "key": dataset.key()} for name, dataset in run.datasets.items()},
        commit=context.plan.commit,
        cautions=components.cautions,
        versions={"python": platform.python_version()} | {name: _version(name) for name in RECORDED_PACKAGES},
    )
    folder.write_record(record)


def as_saved_model(context: JobContext, components: TrainingComponents, weights: dict[str, Any]) -> SavedModel:
    """Return the run's model with those weights, without writing it."""
    settings = as_data(context.settings)
    return SavedModel(
        context.folder.model_file,
        weights=weights,
        model=settings["model"],
        task=settings["task"],
        import_path=context.run.code.imports.get("model"),
        needs_code=context.run.code.has_file_of("model"),
        means=context.means,
        details=components.setup.model_details(),
    )


def record_scores(context: JobContext, iteration: int, scores: Scores) -> None:
    """Add the validation scores of an iteration to the run's record."""
    ranking = context.ranking
    assessed = context.folder.record().assessed | {str(iteration): scores}
    context.folder.update_record(ranking=ranking, assessed=assessed)
    if scores[ranking] is not None:
        log.debug("iteration %d has a validation %s of %.3f", iteration, ranking, scores[ranking])


def record_end(context: JobContext, components: TrainingComponents, is_validated: bool) -> None:
    """Save the best weights as `model.pt`, and record that the run is trained."""
    if not is_validated:
        _mark_diverged(context, "the validation loss was never finite")
        return
    validation = components.validation
    iteration = components.trainer.iteration
    model = as_saved_model(context, components, validation.best_weights)
    replace(model, iteration=validation.best_iteration, validation_loss=validation.best_loss).save()
    reason = None
    if iteration < context.until:
        reason = f"stopped early at iteration {iteration}: validation was best at {validation.best_iteration}"
        log.info("%s", reason)
    context.folder.update_record(
        state="trained",
        reason=reason,
        ended_at=time.time(),
        iterations=iteration,
        best_iteration=validation.best_iteration,
    )


def record_divergence(
    context: JobContext, components: TrainingComponents, error: Diverged, batch: list[Sample]
) -> None:
    """Save the batch on which the run diverged as a snapshot, and record where its suspect samples came from."""
    suspects = [sample for sample in batch if not sample.has_finite_loss] or batch
    components.snapshots.save(error.step.iteration, suspects[0], batch)
    places = "; ".join(str(sample.place) for sample in suspects[:MOST_PLACES_NAMED])
    if len(suspects) > MOST_PLACES_NAMED:
        places += " and more"
    _mark_diverged(context, f"{error}, on {places}")


def record_failure(context: JobContext, error: Exception) -> None:
    """Record that an error or a signal has ended the training."""
    state = "interrupted" if isinstance(error, Interrupted) else "failed"
    context.folder.update_record(state=state, reason=describe_error(error).rstrip("."), ended_at=time.time())


def record_timing(context: JobContext, components: TrainingComponents) -> None:
    """Write how long training and validation took. It comes from the history, and so spans interruptions."""
    history = context.folder.history()
    if history.empty:
        return
    setup = components.setup
    earlier = context.folder.timing().get("training", {})
    peaks = timing.peak_memory(components.trainer.objective.device)
    peaks = {name: max(mib, earlier.get(name, 0)) for name, mib in peaks.items()}
    seconds = history.reindex(columns=["fetch_time", "step_time", "validation_time", "scoring_time"]).sum().to_dict()

    count = components.sample_size * context.settings.training.batch * len(history)
    waiting = seconds["fetch_time"]
    timings = {
        "training": timing.timing(waiting + seconds["step_time"], len(history), count, setup.unit, waiting) | peaks
    }
    if validations := int(history["validation_time"].count()):
        batches = components.validation.batches
        count = validations * sum(map(setup.size, batches))
        timings["validation"] = timing.timing(seconds["validation_time"], validations * len(batches), count, setup.unit)
    if seconds["scoring_time"]:
        timings["scoring"] = {"seconds": seconds["scoring_time"]}
    write_json(context.folder.timing_file(), timings)
    for name, figures in timings.items():
        log.debug("%s took %s", name, timing.describe(figures))


def _mark_diverged(context: JobContext, reason: str) -> None:
    """Record divergence as an outcome, and not as a fault: the job succeeds, so the rest of the sweep is reported."""
    log.error("diverged: %s. Try a lower training.optimizer.lr, or training.clip.", reason)
    context.folder.update_record(state="diverged", reason=reason, ended_at=time.time())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
