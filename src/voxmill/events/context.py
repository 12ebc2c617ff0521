"""A job's stored truths and predictions."""

from pathlib import Path
from typing import Any

import numpy as np

from voxmill.events.config import EventExperiment
from voxmill.events.plan import EventRun, PlannedEvents
from voxmill.pipeline.context import JobContext, read_versioned
from voxmill.tasks.events import Spreads


class EventContext(JobContext):
    run: EventRun
    settings: EventExperiment

    @property
    def dataset(self) -> PlannedEvents:
        return self.run.datasets[self.job.dataset]

    @property
    def ranking(self) -> str:
        return self.settings.task.ranking

    @property
    def spreads(self) -> Spreads:
        return read_versioned(self.folder.decoder_file)["chosen"].get("sigma_factor", {})

    def stored(self, name: str, *datasets: PlannedEvents) -> np.ndarray:
        """Their `truth` or `weight`."""
        places = (self.plan.paths.targets(dataset.targets_key(self.run.settings.task)) for dataset in datasets)
        return np.concatenate([_open(place, name)[...] for place in places])

    def prediction(self, dataset: PlannedEvents) -> Any:
        return _open(self.folder.predictions(dataset.name), "prediction")


def _open(group: Path, name: str) -> Any:
    # Summing a file does without Zarr, and so starts sooner.
    from voxmill.io.store import open_array

    return open_array(group, name)


WORK = EventContext
