"""The scores of weights that are still being trained, on a bounded part of the validation data."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from voxmill.metrics.scorer import Scores
from voxmill.planning.images.plan import PlannedDataset
from voxmill.stages.images.candidates import Part, best_labelled_parts, score_candidates, try_candidates
from voxmill.stages.images.predictor import Predictor
from voxmill.stages.images.work import ImageWork
from voxmill.tasks import Prediction
from voxmill.volumes.volume import Volume

# Of a collection, every so many images are taken, to come to about this many.
VOXELS = 2**21


def assessment(work: ImageWork, saved: dict[str, Any], device: torch.device) -> tuple[str, Scores]:
    """With the name of the one that ranks."""
    task, geometry, predictor = work.settings.task, work.run.geometry, Predictor(work.folder.model_file, device, saved)
    datasets = [list(_parts(work, own, predictor)) for own in work.run.datasets.values() if own.split == "validation"]
    tuned = task.with_decoder(task.choose(try_candidates(task, geometry, datasets), task.ranking(geometry)))
    _, scores = score_candidates(tuned, geometry, datasets, task.measures(geometry))[0]
    return task.ranking(geometry), {name: value for name, value in scores.items() if "/" not in name}


def _parts(work: ImageWork, dataset: PlannedDataset, predictor: Predictor) -> Iterator[Part]:
    task, items = work.settings.task, dataset.items
    for planned in items[:: math.ceil(sum(item.region.size for item in items) / VOXELS)]:
        item = work.open_labels(planned)
        volumes = {name: work.open(planned, name) for name in work.run.predicts_from if name in planned.inputs}
        for box in best_labelled_parts(task, item, task.tuning_part(Prediction(volumes["raw"], predictor.clips))):
            values = predictor.predict(volumes, box, work.settings.prediction.block, mirrors=False)
            predicted = Volume.of(values, planned.geometry.moved(box.start))
            yield Part(item, planned.parents, box, Prediction(predicted, predictor.clips))
