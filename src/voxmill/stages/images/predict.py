"""A run's best weights, applied to one dataset block by block."""

from contextlib import ExitStack
from functools import cache, lru_cache
from pathlib import Path

from voxmill.planning.images.plan import PlannedItem
from voxmill.stages.images.predictor import ImagePredictor, Inputs, blocks_in_flight
from voxmill.stages.images.results import describe_prediction
from voxmill.stages.images.work import ImageContext
from voxmill.stages.images.writing import Draft, fill_scales
from voxmill.stages.predicting import prediction_device, record_timing
from voxmill.stages.saved import load_planned_model
from voxmill.training import timing
from voxmill.volumes.box import Box


def predict(context: ImageContext) -> list[Path]:
    settings, folder, phases = context.run.settings.prediction, context.folder, context.phases
    items = {item.name: item for item in context.items}
    drafts = {
        item.name: Draft(phases, Path(item.name, "prediction"), item.region.shape, item.geometry, settings.zarr_format)
        for item in context.items
    }

    @cache
    def loaded() -> ImagePredictor:
        """A job that finds all blocks done claims no device."""
        device = held.enter_context(prediction_device(context))
        return ImagePredictor(
            folder.model_file, device, load_planned_model(folder.model_file, context.run), settings.precision
        )

    @lru_cache(maxsize=2)
    def inputs(item_name: str) -> Inputs:
        """The blocks of an item follow one another, so its intensities are measured once."""
        item = items[item_name]
        volumes = {name: context.open(item, name) for name in context.run.predicts_from if name in item.inputs}
        return loaded().inputs(volumes, item.inputs["raw"])

    def apply(block: tuple[PlannedItem, Box]) -> tuple[timing.Lap, timing.Timing]:
        (item, box), predictor = block, loaded()
        values = predictor.predict(inputs(item.name), box, settings.block, settings.mirrors)
        drafts[item.name].write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        return predictor.usage.lap(), timing.peak_memory(predictor.device)

    with ExitStack() as held:
        laps, memory = zip(
            *phases.each("predict", context.blocks, apply, blocks_in_flight(context.run.settings.training.device))
        )
    seconds, passes, idle = map(sum, zip(*laps))
    fill_scales(phases, list(drafts.values()))
    voxels = sum(item.region.size for item in context.items)
    peaks = {name: max(own.get(name, 0) for own in memory) for name in memory[0]}
    record_timing(context, timing.timing(seconds, passes, voxels, "voxels", idle) | peaks)
    context.deliver({phases.draft: folder.predictions(context.job.dataset)})
    return [folder.result(context.job.dataset, item.name, "prediction") for item in context.items]
