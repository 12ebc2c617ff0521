"""The intensity statistics of one training item."""

import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.files import write_json
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.work import JSON_FORMAT, Work
from voxmill.volumes import store

log = logging.getLogger(__name__)


def statistics(work: Work, result: Path) -> None:
    raw = work.open(work.item, "raw")
    ndim = raw.geometry.ndim
    found = Normalisation.merge(Normalisation.of(raw.read(box), ndim) for box in raw.box.blocks(store.BLOCK[ndim]))
    write_json(result, {"format": JSON_FORMAT} | asdict(found))
    log.debug("%s: %s", work.job.dataset, found)
