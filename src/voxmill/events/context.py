"""A job on events as its stage sees it, and the truths and predictions that earlier jobs have stored."""

from pathlib import Path
from typing import Any

import numpy as np

from voxmill.events.config import EventExperiment
from voxmill.events.plan import EventRun, PlannedEvents
from voxmill.events.sizing import event_mib
from voxmill.pipeline.context import JobContext, read_versioned
from voxmill.pipeline.folders import ResultsFolder
from voxmill.pipeline.out_of_memory import fitting_accumulation, memory_to_aim_for
from voxmill.tasks.events import Spreads


class EventContext(JobContext):
    """What a stage on events is given."""

    run: EventRun
    settings: EventExperiment

    @property
    def dataset(self) -> PlannedEvents:
        """The job's dataset."""
        return self.run.datasets[self.job.dataset]

    @property
    def ranking(self) -> str:
        """The name of the score that ranks the run."""
        return self.settings.task.ranking

    def suggest_smaller_step(self, available_mib: float, activation_bytes: int) -> dict[str, object]:
        """Return the settings for the same batch in more passes."""
        training = self.settings.training
        sample_mib = event_mib(self.run.readings, self.settings.model, activation_bytes)
        aim_mib = memory_to_aim_for(training.samples_at_once * sample_mib, available_mib)
        return fitting_accumulation(training, sample_mib, aim_mib)

    def stored(self, name: str, *datasets: PlannedEvents) -> np.ndarray:
        """Read the `truth` or the `weight` of all events of those datasets."""
        groups = (self.plan.paths.targets(dataset.targets_key(self.run.settings.task)) for dataset in datasets)
        return np.concatenate([_open(group, name)[...] for group in groups])


def open_prediction(output: ResultsFolder, dataset: PlannedEvents) -> Any:
    """Open a dataset's stored prediction, which has a row for each event."""
    return _open(output.predictions(dataset.name), "prediction")


def read_spreads(output: ResultsFolder) -> Spreads:
    """Read the factor by which calibration scales the uncertainty of each head."""
    return read_versioned(output.decoder_file)["chosen"].get("sigma_factor", {})


def _open(group: Path, name: str) -> Any:
    # Planning imports this module, and does without Zarr.
    from voxmill.io.store import open_array

    return open_array(group, name)
