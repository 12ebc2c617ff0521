"""Choose the decoder's settings on the validation data."""

import logging
import statistics
from pathlib import Path

import numpy as np

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.metrics.scorer import Scorer, Scores
from voxmill.planning.images.plan import PlannedDataset
from voxmill.sampling.item import Item
from voxmill.settings import flatten
from voxmill.stages.images.results import open_prediction
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import FORMAT
from voxmill.tasks import Candidate, ImageTask
from voxmill.training import checkpoints
from voxmill.volumes.box import Box, Point

log = logging.getLogger(__name__)


def tune(work: ImageWork) -> list[Path]:
    task, folder = work.settings.task, work.folder
    ranking = task.ranking(work.run.geometry)
    by_dataset = [_try(work, dataset) for dataset in work.run.datasets.values() if dataset.split == "validation"]
    trials = [(own[0][0], _mean([scores for _, scores in own])) for own in zip(*by_dataset)]
    chosen = task.choose(trials, ranking)
    if chosen:
        log.info("validation data chose %s", ", ".join(f"{name} {value}" for name, value in flatten(chosen).items()))

    for name in task.class_names:
        if name and trials[0][1][f"{ranking}/{name}"] is None:
            log.warning("the validation data have no %s, so that class tunes nothing and ranks nothing", name)

    candidates = [tried | scores for tried, scores in trials]
    record = {"format": FORMAT, "ranking": ranking, "chosen": chosen, "candidates": candidates}
    write_json(folder.decoder_file, record)
    tuned = task.with_decoder(chosen).model_dump(mode="json")
    checkpoints.save(folder.model_file, checkpoints.load(folder.model_file) | {"task": tuned})
    folder.write_config(folder.config() | {"task": as_data(work.settings)["task"]})
    return [folder.decoder_file]


def _try(work: ImageWork, dataset: PlannedDataset) -> list[tuple[Candidate, Scores]]:
    """Each candidate with the score that ranks, in all and for each class."""
    task, geometry = work.settings.task, work.run.geometry
    ranking = task.ranking(geometry)
    ranks = [measure for measure in task.measures(geometry) if ranking in measure.names]
    trials: dict[int, tuple[Candidate, Scorer]] = {}
    for planned in dataset.items:
        item = work.open_labels(planned)
        prediction = open_prediction(work.folder.result(dataset.name, planned.name, "prediction"))
        for box in _best_labelled_parts(task, item, task.tuning_part(prediction)):
            truth, known = task.truth(item, box), item.mask.read(box)
            part = prediction._replace(volume=prediction.volume.crop(box))
            for number, (tried, found) in enumerate(task.decode(part)):
                _, scorer = trials.setdefault(number, (tried, Scorer(ranks, task.class_names, geometry.spacing)))
                scorer.add(truth, task.layers(found.volume.read()), known, (planned.parents, found.parents))
    return [
        (tried, {name: value for name, value in scorer.scores().items() if name.partition("/")[0] == ranking})
        for tried, scorer in trials.values()
    ]


def _mean(by_dataset: list[Scores]) -> Scores:
    """Over the datasets that have the class."""
    defined = {name: [value for own in by_dataset if (value := own[name]) is not None] for name in by_dataset[0]}
    return {name: statistics.fmean(values) if values else None for name, values in defined.items()}


def _best_labelled_parts(task: ImageTask, item: Item, shape: Point) -> list[Box]:
    """For each class, the part that has most of it."""
    parts = list(item.labels.box.blocks(shape))
    counts = [[np.count_nonzero(inside) for inside in task.members(item, box)] for box in parts]
    return [parts[number] for number in np.unique(np.argmax(counts, axis=0))]
