"""Choose the decoder's settings on the validation data."""

import logging
import statistics
from pathlib import Path

import numpy as np

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.sampling.item import Item
from voxmill.stages.work import JSON_FORMAT, Work
from voxmill.training import checkpoints
from voxmill.volumes import store
from voxmill.volumes.box import Box, halve_to_fit

# Every candidate decodes these voxels again.
VOXELS_PER_ITEM = 2_000_000
log = logging.getLogger(__name__)


def tune(work: Work) -> list[Path]:
    task, folder = work.settings.task, work.folder
    by_item = []
    for dataset, planned in work.run.items("validation"):
        item = work.open_labels(planned)
        box = _best_labelled_part(item)
        prediction = store.open_image(folder.result(dataset, planned.name, "prediction")).read(box)
        if not (truth := item.read_labels(box)[0]).any():
            continue
        by_item.append(
            [(tried, task.score([(truth, found)])[task.ranking]) for tried, found in task.decode(prediction)]
        )

    table = [(trials[0][0], statistics.fmean(score for _, score in trials)) for trials in zip(*by_item)]
    chosen, score = min(table, key=lambda row: row[1])
    log.info(
        "chose %s, with a validation %s of %.3f", ", ".join(f"{k} {v}" for k, v in chosen.items()), task.ranking, score
    )

    candidates = [tried | {task.ranking: score} for tried, score in table]
    write_json(folder.decoder_file, {"format": JSON_FORMAT, "chosen": chosen, "candidates": candidates})
    tuned = task.with_decoder(chosen).model_dump(mode="json")
    checkpoints.save(folder.model_file, checkpoints.load(folder.model_file) | {"task": tuned})
    folder.write_config(folder.config() | {"task": as_data(work.settings)["task"]})
    return [folder.decoder_file]


def _best_labelled_part(item: Item) -> Box:
    parts = item.labels.box.blocks(halve_to_fit(item.labels.shape, VOXELS_PER_ITEM))
    return max(parts, key=lambda box: np.count_nonzero(item.read_labels(box)[0]))
