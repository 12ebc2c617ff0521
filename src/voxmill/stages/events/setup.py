"""What events bring to training."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.models.binding import Binding
from voxmill.models.cautions import is_activated
from voxmill.models.network import evaluating
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.sampling.order import LANES
from voxmill.stages.assembly import TrainingSetup
from voxmill.stages.events.network import build_event_model
from voxmill.stages.events.rows import open_rows, validation_batches
from voxmill.stages.events.work import EventContext
from voxmill.stages.network import check_inputs, check_names
from voxmill.training.transit import to_device


class EventTrainingSetup(TrainingSetup):
    unit = "events"

    def __init__(self, context: EventContext, device: torch.device) -> None:
        self.context, self.device, self.task, path = (
            context,
            device,
            context.settings.task,
            context.run.code.imports.get("model"),
        )
        self.network = build_event_model(
            context.settings.model, path, context.folder.code, self.task, context.run.readings, device
        )
        self.loss, self.activate, self.scales = self.task.loss(), self.task.activate, {}

    def workers(self, wanted: int) -> int:
        """So that each keeps to lanes of its own."""
        return max(count for count in range(wanted + 1) if not count or LANES % count == 0)

    def open(self, positions: range, readers: int) -> BatchSource:
        training, rows = self.context.settings.training, open_rows(self.context, positions, readers)
        tensors = to_device(rows[1].split(training.accumulate)[0].arrays, self.device)
        check_inputs(self.network.binding, tensors)
        shapes = " and ".join(f"{name} of {format_shape(tensors[name].shape)}" for name in self.context.run.readings)
        with evaluating(self.network.model), error_prefix(f"with {shapes}"):
            results = self.network(tensors)
        self._check_output(results, len(tensors["target"]))
        check_names(training, results, tensors)
        self.returned = [name for name in results if name.startswith("output.")]
        return rows

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]:
        if not self.context.settings.loss.kind and any(is_activated(self.network, tensors, n) for n in self.returned):
            yield "The model ends in a sigmoid or softmax, but its output is taken for logits. Remove the model's."
        for name in sorted(self.context.run.readings.keys() - self.network.binding.names):
            yield f"The model does not take the input {name}. Give its `forward` a parameter of that name."
        if self.task.weight and "weight" not in loss.names:
            yield "The loss does not take `weight`, so task.weight has no effect."

    def take_pretrained(self) -> str | None:
        return None

    def held_back(self) -> list[Batch]:
        return validation_batches(self.context)

    def size(self, batch: Batch) -> int:
        return len(batch.places)

    def for_prediction(self) -> dict[str, Any]:
        readings = {name: asdict(reading) for name, reading in self.context.run.readings.items()}
        return {"inputs": readings, "batch_size": self.context.settings.training.samples_at_once}

    def _check_output(self, results: dict[str, Tensor], events: int) -> None:
        output, widths = results["output"], {name: len(head.outputs) for name, head in self.task.heads.items()}
        parts_fit = all(results[name].numel() == events * width for name, width in widths.items() if name in results)
        if output.shape != (events, sum(widths.values())) or not output.is_floating_point() or not parts_fit:
            returned = ", ".join(
                format_shape(value.shape) for name, value in results.items() if name.startswith("output.")
            )
            raise UserError(
                f"model: for {events} events it returns {returned} of {output.dtype}, and the heads need floats: "
                f"{', '.join(f'{width} for {name}' for name, width in widths.items())}. Return them side by side in "
                "one tensor, or in a dict by the heads' names."
            )


setup = EventTrainingSetup
