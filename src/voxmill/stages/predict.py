"""A run's best weights, applied to one dataset block by block."""

import logging
import time
from pathlib import Path

import numpy as np

from voxmill.files import remove_partials, replacing, write_json
from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.predictor import Predictor
from voxmill.stages.results import finish_prediction
from voxmill.stages.work import Work
from voxmill.training import timing
from voxmill.volumes import store

log = logging.getLogger(__name__)


def predict(work: Work) -> list[Path]:
    settings, folder, dataset = work.run.settings.prediction, work.folder, work.job.dataset
    remove_partials(folder.predictions(dataset))
    with (
        claimed_devices(work.run.settings.training.device, 1) as (device,),
        replacing(folder.predictions(dataset)) as partial,
    ):
        predictor, started = Predictor(folder.model_file, use_device(device, work.threads)), time.perf_counter()
        for item in work.items:
            for group in (partial, partial / item.name):
                store.create_group(group, settings.zarr_format)
            path, shape = partial / item.name / "prediction", (predictor.channels, *item.region.shape)
            image = store.create_image(path, shape, np.float32, item.geometry, settings.zarr_format)
            volumes = {name: work.open(item, name) for name in work.run.predicts_from if name in item.inputs}
            predictor.fill(image, volumes, settings.block, settings.mirrors)
            finish_prediction(path, predictor.task, predictor.clips)

    voxels = sum(item.region.size for item in work.items)
    found = timing.timing(time.perf_counter() - started, predictor.blocks, voxels, predictor.waiting)
    found |= timing.peak_memory(predictor.device)
    write_json(folder.timing_file(dataset), {f"prediction/{dataset}": found})
    log.info("predicting %s took %s", dataset, timing.describe(found))
    return [folder.result(dataset, item.name, "prediction") for item in work.items]
