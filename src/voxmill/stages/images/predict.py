"""A run's best weights, applied to one dataset block by block."""

import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

from voxmill.planning.images.plan import PlannedItem
from voxmill.stages.images.predictor import Predictor
from voxmill.stages.images.results import describe_prediction
from voxmill.stages.images.work import ImageWork
from voxmill.stages.images.writing import Draft, fill_scales
from voxmill.stages.predicting import prediction_device, record_timing
from voxmill.training import timing
from voxmill.volumes.box import Box


class _Spent(NamedTuple):
    seconds: float
    passes: int
    waiting: float
    memory: timing.Timing


def predict(work: ImageWork) -> list[Path]:
    settings, folder, steps = work.run.settings.prediction, work.folder, work.steps
    drafts = {
        item.name: Draft(steps, Path(item.name, "prediction"), item.region.shape, item.geometry, settings.zarr_format)
        for item in work.items
    }

    @cache
    def loaded() -> Predictor:
        return Predictor(folder.model_file, held.enter_context(prediction_device(work)))

    def apply(block: tuple[PlannedItem, Box]) -> _Spent:
        (item, box), predictor, started = block, loaded(), time.perf_counter()
        predictor.blocks, predictor.waiting = 0, 0
        volumes = {name: work.open(item, name) for name in work.run.predicts_from if name in item.inputs}
        values = predictor.predict(volumes, box, settings.block, settings.mirrors)
        drafts[item.name].write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        seconds = time.perf_counter() - started
        return _Spent(seconds, predictor.blocks, predictor.waiting, timing.peak_memory(predictor.device))

    with ExitStack() as held:
        seconds, passes, waiting, memory = zip(*steps.each("predict", work.blocks, apply))
    fill_scales(steps, list(drafts.values()))
    voxels = sum(item.region.size for item in work.items)
    peaks = {name: max(own.get(name, 0) for own in memory) for name in memory[0]}
    record_timing(work, timing.timing(sum(seconds), sum(passes), voxels, "voxels", sum(waiting)) | peaks)
    steps.deliver({steps.draft: folder.predictions(work.job.dataset)})
    return [folder.result(work.job.dataset, item.name, "prediction") for item in work.items]
