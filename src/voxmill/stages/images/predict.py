"""A run's best weights, applied to one dataset block by block."""

import time
from pathlib import Path

import numpy as np

from voxmill.stages.images.predictor import Predictor
from voxmill.stages.images.results import finish_prediction
from voxmill.stages.images.work import ImageWork
from voxmill.stages.predicting import predicting, record_timing
from voxmill.training import timing
from voxmill.volumes import store


def predict(work: ImageWork) -> list[Path]:
    settings, folder, dataset = work.run.settings.prediction, work.folder, work.job.dataset
    with predicting(work) as (device, partial):
        predictor, started = Predictor(folder.model_file, device), time.perf_counter()
        for item in work.items:
            for group in (partial, partial / item.name):
                store.create_group(group, settings.zarr_format)
            path, shape = partial / item.name / "prediction", (predictor.channels, *item.region.shape)
            image = store.create_image(path, shape, np.float32, item.geometry, settings.zarr_format)
            volumes = {name: work.open(item, name) for name in work.run.predicts_from if name in item.inputs}
            predictor.fill(image, volumes, settings.block, settings.mirrors)
            finish_prediction(path, predictor.task, predictor.clips)

    voxels = sum(item.region.size for item in work.items)
    found = timing.timing(time.perf_counter() - started, predictor.blocks, voxels, "voxels", predictor.waiting)
    record_timing(work, found, device)
    return [folder.result(dataset, item.name, "prediction") for item in work.items]
