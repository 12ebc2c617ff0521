"""Calibrate the uncertainties on the validation events."""

import logging
from pathlib import Path

import numpy as np

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.stages.events.work import EventContext
from voxmill.stages.work import FORMAT
from voxmill.training import checkpoints

log = logging.getLogger(__name__)


def tune(context: EventContext) -> list[Path]:
    task, folder, datasets = context.settings.task, context.folder, context.run.of_splits("validation")
    prediction = np.concatenate([context.prediction(dataset)[...] for dataset in datasets])
    spreads = task.spreads(prediction, context.stored("truth", *datasets))
    for name, spread in spreads.items():
        log.info("validation data scale the uncertainty of %s by %.3g", name, spread)
    chosen, settings = {"sigma_factor": spreads}, {"task": as_data(context.settings)["task"]}
    write_json(folder.decoder_file, {"format": FORMAT, "ranking": task.ranking, "chosen": chosen})
    checkpoints.save(folder.model_file, checkpoints.load(folder.model_file) | chosen | settings)
    folder.write_config(folder.config() | settings)
    return [folder.decoder_file]
