"""The part of training that is particular to events: their batches, a trial pass of the model, and validation."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.events.context import EventContext
from voxmill.events.dataset import held_back, open_rows, validation_batches
from voxmill.events.padding import check_padding
from voxmill.events.predict import EventPredictor, build_event_model
from voxmill.metrics.events import all_scores
from voxmill.metrics.scorer import Scores
from voxmill.models.binding import Binding, evaluating
from voxmill.models.sanity_checks import is_activated
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.sampling.event_batches import LANES
from voxmill.training.build import TrainingSetup, check_inputs, check_names
from voxmill.training.copies import to_device
from voxmill.training.saved_model import SavedModel


class EventTrainingSetup(TrainingSetup):
    """The model, the loss and the batches of a run on events."""

    unit = "events"

    def __init__(self, context: EventContext, device: torch.device) -> None:
        self.context = context
        self.device = device
        self.task = context.settings.task
        path = context.run.code.imports.get("model")
        self.model = build_event_model(
            context.settings.model, path, context.folder.code, self.task, context.run.readings, device
        )
        self.loss = self.task.loss()
        self.activate = self.task.activate
        self.scales = {}

    def workers(self, wanted: int) -> int:
        """Return the most data workers, up to `wanted`, that divide the lanes evenly, so each keeps to its own."""
        return max(count for count in range(wanted + 1) if not count or LANES % count == 0)

    def open_batches(self, positions: range, readers: int) -> BatchSource:
        """Return those samples of each batch, once a trial pass has shown that the model fits them."""
        training = self.context.settings.training
        rows = open_rows(self.context, positions, readers)
        tensors = to_device(rows[1].split(training.accumulate)[0].arrays, self.device)
        check_inputs(self.model.binding, tensors)
        shapes = " and ".join(f"{name} of {format_shape(tensors[name].shape)}" for name in self.context.run.readings)
        with evaluating(self.model.model), error_prefix(f"with {shapes}"):
            results = self.model(tensors)
        self._check_output(results, len(tensors["target"]))
        check_names(training, results, tensors)
        if not self.context.settings.model.is_built_in:
            check_padding(self.model, tensors, rows.normalise.layouts)
        self.returned = [name for name in results if name.startswith("output.")]
        return rows

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]:
        """Yield a warning for each thing in the model or the loss that is allowed, but rarely meant."""
        uses_task_loss = not self.context.settings.loss.kind
        if uses_task_loss and any(is_activated(self.model, tensors, name) for name in self.returned):
            yield "The model ends in a sigmoid or softmax, but its output is taken for logits. Remove the model's."
        for name, reading in self.context.run.readings.items():
            if self.model.binding.names.isdisjoint(reading.arrays(name)):
                yield f"The model does not take the input {name}. Give its `forward` a parameter of that name."
        is_weighted = self.task.weight or self.context.configuration.get("class_factors")
        if is_weighted and "weight" not in loss.names:
            yield "The loss does not take `weight`, so task.weight and class_weights have no effect on training."

    def load_pretrained(self) -> str | None:
        """Return `None`, since no model for events has a pretrained part."""
        return None

    def validation_batches(self) -> list[Batch]:
        """Return the fixed batches that the validation loss is measured on."""
        return validation_batches(self.context)

    def size(self, batch: Batch) -> int:
        """Return the number of events in a batch."""
        return len(batch.places)

    def model_details(self) -> dict[str, Any]:
        """Return what `model.pt` needs besides weights and settings."""
        readings = {name: reading.as_stored() for name, reading in self.context.run.readings.items()}
        return {"inputs": readings, "batch_size": self.context.settings.training.samples_at_once}

    def score(self, model: SavedModel) -> Scores:
        """Return the scores of a model that is still being trained, on the events that validate it."""
        context = self.context
        rows = open_rows(context, range(0), split="validation")
        predictor = EventPredictor(model, self.device)
        batches = held_back(context, rows)
        prediction = np.concatenate([predictor.predict(rows.events.take(numbers)) for numbers in batches])
        truth = context.stored("truth", *context.run.of_splits("validation"))[np.concatenate(batches)]
        return all_scores(self.task.outcomes(prediction, truth, {}))

    def _check_output(self, results: dict[str, Tensor], events: int) -> None:
        output = results["output"]
        widths = {name: len(head.outputs) for name, head in self.task.heads.items()}
        parts_fit = all(results[name].numel() == events * width for name, width in widths.items() if name in results)
        if output.shape != (events, sum(widths.values())) or not output.is_floating_point() or not parts_fit:
            returned = ", ".join(
                format_shape(value.shape) for name, value in results.items() if name.startswith("output.")
            )
            raise UserError(
                f"for {events} events it returns {returned} of {output.dtype}, and the heads need floats: "
                f"{', '.join(f'{width} for {name}' for name, width in widths.items())}. Return them side by side in "
                "one tensor, or in a dict by the heads' names.",
                key="model",
            )
