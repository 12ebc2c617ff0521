"""What follows from the data: the normalisation, and each setting that was left `auto`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.config.dotted import value_of
from voxmill.files import write_json
from voxmill.planning.derivation import derive
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.statistics import checked_labels
from voxmill.stages.work import JSON_FORMAT, Work, read_versioned
from voxmill.targets.census import Census

log = logging.getLogger(__name__)


def configure(work: Work, result: Path) -> None:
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
    for name, found in derived.items():
        if value_of(settings, name) is None:
            log.info("%s is %s: %s.", name, json.dumps(found.value), found.reason)
    write_json(
        result,
        {
            "format": JSON_FORMAT,
            "normalisation": asdict(normalisation),
            "derived": {name: found._asdict() for name, found in derived.items()},
        },
    )
