"""What a training writes into its folder when it starts, and however it ends."""

import logging
import platform
import uuid
from importlib import metadata
from typing import Any

import torch

from voxmill.config.validation import as_data
from voxmill.errors import Interrupted
from voxmill.files import remove_partials, write_json
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.runner import describe_error
from voxmill.training import checkpoints, timing
from voxmill.training.build import TrainingComponents
from voxmill.training.callback import Diverged
from voxmill.training.snapshots import Sample

RECORDED_PACKAGES = ("voxmill", "torch", "numpy", "numba", "scipy", "zarr", "mwatershed", "snakemake")
PLACES_NAMED = 8
log = logging.getLogger(__name__)


def record_start(context: JobContext, run: TrainingComponents) -> None:
    folder = context.folder
    origin = context.settings.training.init_from
    initial = context.run.initial
    for caution in run.cautions:
        log.warning("%s", caution)
    for place in (folder.path, folder.checkpoints, folder.snapshots):
        remove_partials(place)
    # Scores are of the weights that they were taken with.
    folder.metrics_file.unlink(missing_ok=True)
    folder.write_config(as_data(context.settings))
    folder.update_record(
        id=folder.record().get("id", uuid.uuid4().hex),
        key=context.run.key,
        state="training",
        reason=None,
        learnt_nothing=None,
        swept=context.run.swept,
        changeable=[name for name in context.settings.unkeyed() if name not in context.run.swept],
        derived=context.configuration["derived"],
        init_from={"path": origin.path, "identity": initial.identity} if origin and initial else None,
        data={name: {"split": own.split, "key": own.key()} for name, own in context.run.datasets.items()},
        commit=context.plan.commit,
        cautions=run.cautions,
        versions={"python": platform.python_version()} | {name: _version(name) for name in RECORDED_PACKAGES},
    )


def saved_model(context: JobContext, run: TrainingComponents) -> dict[str, Any]:
    """What `model.pt` holds besides the weights."""
    settings = as_data(context.settings)
    return {
        "model": settings["model"],
        "import": context.run.code.imports.get("model"),
        "needs_code": context.run.code.has_file_of("model"),
        "task": settings["task"],
        "means": {name: torch.from_numpy(mean) for name, mean in context.means.items()},
        **run.setup.for_prediction(),
    }


def record_end(context: JobContext, run: TrainingComponents, validated: bool) -> None:
    if not validated:
        return _mark_diverged(context, "the validation loss was never finite")
    validation = run.validation
    iteration = run.trainer.iteration
    best = {"iteration": validation.best_iteration, "validation_loss": validation.best_loss}
    checkpoints.save(
        context.folder.model_file, {"model_state_dict": validation.best_weights} | best | saved_model(context, run)
    )
    reason = None
    if iteration < context.until:
        reason = f"stopped early at iteration {iteration}: validation was best at {validation.best_iteration}"
        log.info("%s", reason)
    lengths = {"iterations": iteration, "best_iteration": validation.best_iteration}
    return context.folder.update_record(state="trained", reason=reason, **lengths)


def record_divergence(context: JobContext, run: TrainingComponents, error: Diverged, batch: list[Sample]) -> None:
    suspects = [sample for sample in batch if not sample.sound] or batch
    run.snapshots.save(error.step.iteration, suspects[0], batch)
    places = "; ".join(str(sample.place) for sample in suspects[:PLACES_NAMED])
    _mark_diverged(context, f"{error}, on {places}{' and more' * (len(suspects) > PLACES_NAMED)}")


def record_failure(context: JobContext, error: Exception) -> None:
    state = "interrupted" if isinstance(error, Interrupted) else "failed"
    context.folder.update_record(state=state, reason=describe_error(error).rstrip("."))


def record_timing(context: JobContext, run: TrainingComponents) -> None:
    if not (history := context.folder.history()):
        return
    unit = run.setup.unit
    earlier = context.folder.timing().get("training", {})
    peaks = {
        name: max(mib, earlier.get(name, 0)) for name, mib in timing.peak_memory(run.trainer.objective.device).items()
    }
    found = {
        "training": timing.training_timing(history, run.sample_size * context.settings.training.batch, unit) | peaks
    }
    if times := [row["validation_time"] for row in history if "validation_time" in row]:
        batches = list(run.validation.batches) * len(times)
        found["validation"] = timing.timing(sum(times), len(batches), sum(map(run.setup.size, batches)), unit)
    if seconds := sum(row.get("scoring_time", 0) for row in history):
        found["scoring"] = {"seconds": seconds}
    write_json(context.folder.timing_file(), found)
    for name, figures in found.items():
        log.info("%s took %s", name, timing.describe(figures))


def _mark_diverged(context: JobContext, reason: str) -> None:
    """This is an outcome, not a fault: the job succeeds, so that the rest of the sweep is reported."""
    log.error("diverged: %s. Try a lower training.optimizer.lr, or training.clip.", reason)
    context.folder.update_record(state="diverged", reason=reason)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
