"""What follows from the data: the normalisation, and each setting that was left `auto`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from voxmill.config.dotted import with_derived
from voxmill.planning.images.derivation import derive
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.derived import write_configuration
from voxmill.stages.images.statistics import checked_labels
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import read_versioned
from voxmill.targets.census import Census
from voxmill.tasks import ImageTask, Labelled
from voxmill.volumes.geometry import Geometry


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
    filled = with_derived(settings, {name: found.value for name, found in derived.items()})
    said = list(_findings(filled.task, work.run.geometry, labels, normalisation))
    write_configuration(work, result, derived, said, normalisation=asdict(normalisation))


def _findings(task: ImageTask, geometry: Geometry, labels: list[Labelled], scaled: Normalisation) -> Iterator[str]:
    shares = (f"{name or 'objects'} {extent.share:.1%}" for name, extent in task.extents(geometry, labels).items())
    yield f"Of the annotated training voxels: {', '.join(shares)}."
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (scaled.mean, scaled.std))
    yield f"Intensities are normalised by a mean of {mean} and a standard deviation of {std}."
    alike = [" with ".join(geometry.axes[axis] for axis in group) for group in task.swappable(geometry) if group[1:]]
    swaps = f"swap {' and '.join(alike)}, whose voxels are alike" if alike else "swap none, since their voxels differ"
    yield f"Augmentation may mirror all axes, and {swaps}."
    results = "tracks" if task.finds_tracks(geometry) else "objects" if task.finds_objects else "regions"
    yield f"The decoder gives {results}, and validation data tune it by {task.ranking(geometry)}."
