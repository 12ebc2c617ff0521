"""The scores of weights that are still being trained, on a bounded part of the validation data."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from voxmill.metrics.scorer import Scores
from voxmill.planning.images.plan import PlannedDataset, PlannedItem
from voxmill.stages.images.candidates import Part, best_labelled_parts, score_candidates, try_candidates
from voxmill.stages.images.predictor import ImagePredictor
from voxmill.stages.images.work import ImageContext
from voxmill.tasks import Prediction
from voxmill.volumes.blocks import blocks
from voxmill.volumes.volume import Volume

# Of a collection, every so many images are taken, to come to about this many.
VOXELS = 2**21


def assessment(context: ImageContext, saved: dict[str, Any], device: torch.device) -> Scores:
    task, geometry, predictor = (
        context.settings.task,
        context.run.geometry,
        ImagePredictor(context.folder.model_file, device, saved),
    )
    datasets = [
        list(_parts(context, own, predictor)) for own in context.run.datasets.values() if own.split == "validation"
    ]
    trials = try_candidates(task, geometry, datasets, [item for _, item in context.run.items("validation")])
    tuned = task.with_decoder(task.choose(trials, task.ranking(geometry)))
    _, scores = score_candidates(tuned, geometry, datasets, task.measures(geometry))[0]
    return {name: value for name, value in scores.items() if "/" not in name}


def _parts(context: ImageContext, dataset: PlannedDataset, predictor: ImagePredictor) -> Iterator[Part]:
    task = context.settings.task
    for planned in _chosen(context, dataset.items):
        item = context.open_labels(planned)
        volumes = {name: context.open(planned, name) for name in context.run.predicts_from if name in planned.inputs}
        inputs = predictor.inputs(volumes, planned.inputs["raw"])
        for box in best_labelled_parts(task, item, task.tuning_part(Prediction(volumes["raw"], predictor.clips))):
            values = predictor.predict(inputs, box, context.settings.prediction.block, mirrors=False)
            predicted = Volume.of(values, planned.geometry.moved(box.start))
            yield Part(item, planned, box, Prediction(predicted, predictor.clips))


def _chosen(context: ImageContext, items: list[PlannedItem]) -> list[PlannedItem]:
    """Those at even steps, and for a class that they lack, the first that has it."""

    def holds(planned: PlannedItem) -> np.ndarray:
        item = context.open_labels(planned)
        members = (
            context.settings.task.members(item, box) for box in blocks(planned.region.shape, planned.geometry.axes)
        )
        return np.any([inside.reshape(len(inside), -1).any(axis=1) for inside in members], axis=0)

    chosen = items[:: math.ceil(sum(item.region.size for item in items) / VOXELS)]
    if len(chosen) < len(items):
        held = np.any([*map(holds, chosen)], axis=0)
        for planned in items:
            if not held.all() and ((own := holds(planned)) & ~held).any():
                chosen, held = [*chosen, planned], held | own
    return chosen
