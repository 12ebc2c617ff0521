"""Putting the models of a point's folds or seeds together into one, in a folder that looks like a run's."""

import shutil
from dataclasses import replace
from pathlib import Path

from voxmill.config.validation import as_data
from voxmill.errors import UserError
from voxmill.files import remove
from voxmill.models.combined import joined_weights
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import RunRecord
from voxmill.pipeline.hashing import digest
from voxmill.training.saved_model import SavedModel


def assemble(context: JobContext) -> list[Path]:
    """Write the ensemble's model, code, config and record. Its decoder is yet to be tuned."""
    run = context.run
    folder = context.folder
    members = [context.plan.paths.run(name) for name in run.members]
    records = [member.record() for member in members]
    models = [SavedModel.load_in_experiment(member.model_file, run) for member in members]
    for member, model in zip(members, models):
        if _settings_of(model) != _settings_of(models[0]):
            raise UserError(
                f"{member.path.name} and {members[0].path.name} began with different derived settings, so they make "
                "no ensemble. Train the older one afresh, with `voxmill set-aside`."
            )
    # Scores are of the weights that they were taken with.
    folder.metrics_file.unlink(missing_ok=True)
    remove(folder.code)
    if members[0].code.is_dir():
        shutil.copytree(members[0].code, folder.code, ignore=shutil.ignore_patterns("__pycache__"))
    folder.write_record(_record(context, records))
    settings = as_data(context.settings)
    folder.write_config(settings)
    weights = joined_weights([model.weights for model in models])
    replace(models[0], file=folder.model_file, weights=weights, task=settings["task"], members=list(run.members)).save()
    return [folder.model_file, folder.record_file]


def _settings_of(model: SavedModel) -> list:
    """Return what the members must have in common to be given one input."""
    return [model.model, model.details["normalisation"], model.details["footprint"]]


def _record(context: JobContext, members: list[RunRecord]) -> RunRecord:
    """Return the ensemble's record. Its id changes with any member's weights."""
    run = context.run
    return replace(
        members[0],
        id=digest([[member.id, member.best_iteration] for member in members]),
        key=run.key,
        swept=run.swept,
        reason=None,
        data={name: {"split": dataset.split, "key": dataset.key()} for name, dataset in run.datasets.items()},
        cautions=[],
        started_at=min(filter(None, (member.started_at for member in members)), default=None),
        ended_at=max(filter(None, (member.ended_at for member in members)), default=None),
        iterations=max(member.iterations for member in members),
        best_iteration=max(member.best_iteration or 0 for member in members),
        assessed={},
    )
