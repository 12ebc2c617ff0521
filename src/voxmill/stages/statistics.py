"""The intensity statistics of one training dataset."""

import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.files import write_json
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.work import JSON_FORMAT, Work
from voxmill.volumes import store

log = logging.getLogger(__name__)


def statistics(work: Work, result: Path) -> None:
    raws, ndim = [work.open(item, "raw") for item in work.items], work.run.geometry.ndim
    found = Normalisation.merge(Normalisation.of(raw.read(box), ndim) for raw in raws for box in store.blocks(raw))
    write_json(result, {"format": JSON_FORMAT} | asdict(found))
    log.debug("%s: %s", work.job.dataset, found)
