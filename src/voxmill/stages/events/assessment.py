"""The scores of weights that are still being trained, on the events that validate them."""

from typing import Any

import numpy as np
import torch

from voxmill.metrics.events import all_scores
from voxmill.metrics.scorer import Scores
from voxmill.stages.events.predictor import EventPredictor
from voxmill.stages.events.rows import held_back, open_rows
from voxmill.stages.events.work import EventContext


def assessment(context: EventContext, saved: dict[str, Any], device: torch.device) -> Scores:
    task, rows = context.settings.task, open_rows(context, range(0), split="validation")
    predictor, batches = EventPredictor(context.folder.model_file, device, saved), held_back(context, rows)
    prediction = np.concatenate([predictor.predict(rows.events.take(numbers)) for numbers in batches])
    truth = context.stored("truth", *context.run.of_splits("validation"))[np.concatenate(batches)]
    return all_scores(task.outcomes(prediction, truth, {}))
