"""What follows from the training data: the normalisation, and each setting that was left `auto`."""

import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.files import write_json
from voxmill.planning.derivation import derive
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.work import JSON_FORMAT, Work, read_versioned

log = logging.getLogger(__name__)


def configure(work: Work, result: Path) -> None:
    items = [item for _, item in work.run.items("train")]
    keys = sorted(dataset.statistics_key() for dataset in work.run.datasets.values() if dataset.split == "train")
    parts = (read_versioned(work.plan.paths.statistics(key)) for key in keys)
    normalisation = Normalisation.merge(Normalisation(**part) for part in parts)
    if fixed := work.run.settings.training.normalise:
        channels = len(normalisation.mean)
        normalisation = Normalisation(normalisation.voxels, [fixed.mean] * channels, [fixed.std] * channels)
    derived = derive(work.run.settings, items)
    for name, found in derived.items():
        log.info("%s is %s: %s.", name, found.value, found.reason)
    write_json(
        result,
        {
            "format": JSON_FORMAT,
            "normalisation": asdict(normalisation),
            "derived": {name: found._asdict() for name, found in derived.items()},
        },
    )
