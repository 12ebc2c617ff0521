"""A run's best weights, applied to one dataset block by block."""

from contextlib import ExitStack
from functools import cache, lru_cache
from pathlib import Path

from voxmill.planning.images.plan import PlannedItem
from voxmill.stages.images.predictor import Inputs, Predictor, blocks_in_flight
from voxmill.stages.images.results import describe_prediction
from voxmill.stages.images.work import ImageWork
from voxmill.stages.images.writing import Draft, fill_scales
from voxmill.stages.predicting import prediction_device, record_timing
from voxmill.stages.saved import load_planned_model
from voxmill.training import timing
from voxmill.volumes.box import Box


def predict(work: ImageWork) -> list[Path]:
    settings, folder, steps = work.run.settings.prediction, work.folder, work.steps
    items = {item.name: item for item in work.items}
    drafts = {
        item.name: Draft(steps, Path(item.name, "prediction"), item.region.shape, item.geometry, settings.zarr_format)
        for item in work.items
    }

    @cache
    def loaded() -> Predictor:
        """A job that finds all blocks done claims no device."""
        device = held.enter_context(prediction_device(work))
        return Predictor(folder.model_file, device, load_planned_model(folder.model_file, work.run), settings.precision)

    @lru_cache(maxsize=2)
    def inputs(item_name: str) -> Inputs:
        """The blocks of an item follow one another, so its intensities are measured once."""
        item = items[item_name]
        volumes = {name: work.open(item, name) for name in work.run.predicts_from if name in item.inputs}
        return loaded().inputs(volumes, item.inputs["raw"])

    def apply(block: tuple[PlannedItem, Box]) -> tuple[timing.Lap, timing.Timing]:
        (item, box), predictor = block, loaded()
        values = predictor.predict(inputs(item.name), box, settings.block, settings.mirrors)
        drafts[item.name].write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        return predictor.usage.lap(), timing.peak_memory(predictor.device)

    with ExitStack() as held:
        laps, memory = zip(
            *steps.each("predict", work.blocks, apply, blocks_in_flight(work.run.settings.training.device))
        )
    seconds, passes, idle = map(sum, zip(*laps))
    fill_scales(steps, list(drafts.values()))
    voxels = sum(item.region.size for item in work.items)
    peaks = {name: max(own.get(name, 0) for own in memory) for name in memory[0]}
    record_timing(work, timing.timing(seconds, passes, voxels, "voxels", idle) | peaks)
    work.deliver({steps.draft: folder.predictions(work.job.dataset)})
    return [folder.result(work.job.dataset, item.name, "prediction") for item in work.items]
