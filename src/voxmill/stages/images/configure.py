"""What follows from the data: the normalisation, and each setting that was left `auto`."""

from dataclasses import asdict
from pathlib import Path

from voxmill.planning.images.derivation import derive
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.derived import write_configuration
from voxmill.stages.images.statistics import checked_labels
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import read_versioned
from voxmill.targets.census import Census


def configure(work: ImageWork, result: Path) -> None:
    settings = work.run.settings
    datasets = [dataset for dataset in work.run.datasets.values() if dataset.split in ("train", "validation")]
    datasets.sort(key=lambda dataset: (dataset.split, dataset.statistics_key()))
    parts = [read_versioned(work.plan.paths.statistics(dataset.statistics_key())) for dataset in datasets]
    labels = [checked_labels(settings.task, d, Census(**part["labels"])) for d, part in zip(datasets, parts)]

    normalisation = Normalisation.merge(Normalisation(**part["intensities"]) for part in parts if "intensities" in part)
    if fixed := settings.training.normalise:
        channels = len(normalisation.mean)
        normalisation = Normalisation(normalisation.voxels, [fixed.mean] * channels, [fixed.std] * channels)
    derived = derive(settings, [item for _, item in work.run.items("train")], labels)
    write_configuration(work, result, derived, normalisation=asdict(normalisation))
