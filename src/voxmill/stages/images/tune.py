"""Choose the decoder's settings on the validation data."""

import logging
from collections.abc import Iterator
from pathlib import Path

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.planning.images.plan import PlannedDataset
from voxmill.settings import flatten
from voxmill.stages.images.candidates import Part, best_labelled_parts, try_candidates
from voxmill.stages.images.results import open_prediction
from voxmill.stages.images.work import ImageContext
from voxmill.stages.work import FORMAT
from voxmill.training import checkpoints

log = logging.getLogger(__name__)


def tune(context: ImageContext) -> list[Path]:
    task, folder = context.settings.task, context.folder
    ranking = task.ranking(context.run.geometry)
    validation = (dataset for dataset in context.run.datasets.values() if dataset.split == "validation")
    items = [item for _, item in context.run.items("validation")]
    trials = try_candidates(
        task, context.run.geometry, (_validation_parts(context, dataset) for dataset in validation), items
    )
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
    folder.write_config(folder.config() | {"task": as_data(context.settings)["task"]})
    return [folder.decoder_file]


def _validation_parts(context: ImageContext, dataset: PlannedDataset) -> Iterator[Part]:
    task = context.settings.task
    for planned in dataset.items:
        item = context.open_labels(planned)
        prediction = open_prediction(context.folder.result(dataset.name, planned.name, "prediction"))
        for box in best_labelled_parts(task, item, task.tuning_part(prediction)):
            yield Part(item, planned, box, prediction._replace(volume=prediction.volume.crop(box)))
