"""The network for events that settings describe."""

from collections.abc import Mapping
from pathlib import Path

import torch

from voxmill.config.events import EventModelConfig
from voxmill.events.inputs import Reading
from voxmill.models.cnn import EventCNN
from voxmill.models.network import BoundModel
from voxmill.stages.network import build_user_model
from voxmill.tasks.events import Events


def build_event_model(
    settings: EventModelConfig,
    path: str | None,
    code: Path,
    task: Events,
    readings: Mapping[str, Reading],
    device: torch.device,
) -> BoundModel:
    shapes, outputs = {name: reading.shape for name, reading in readings.items()}, len(task.channel_names)
    if path is None:
        cnn = EventCNN(
            list(shapes.values()), outputs, settings.width, settings.depth, settings.features, settings.dropout
        )
        return BoundModel(cnn.to(device), {str(place): name for place, name in enumerate(shapes)}, (), None)

    offered: dict = {"shapes": shapes, "out_channels": outputs}
    offered["heads"] = {name: len(head.outputs) for name, head in task.heads.items()}
    sole = next(iter(shapes)) if len(shapes) == 1 else None
    offered |= {"in_channels": shapes[sole][0], "ndim": len(shapes[sole]) - 1} if sole else {}
    model = build_user_model(settings, path, code, offered, device).to(device)
    return BoundModel(model, settings.inputs, settings.outputs, settings.output, sole, list(task.heads))
