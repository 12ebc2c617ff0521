"""A run's snapshots, drawn as panels."""

import logging
from pathlib import Path

from voxmill.runs import by_iteration
from voxmill.stages.work import Work

log = logging.getLogger(__name__)


def snapshots(work: Work) -> list[Path]:
    pictures = []
    for iteration, snapshot in by_iteration(work.folder.snapshots).items():
        picture = work.folder.pictures / f"{iteration}.png"
        if not picture.exists() or picture.stat().st_mtime_ns < snapshot.stat().st_mtime_ns:
            title = f"{work.run.name}, iteration {iteration}"
            work.part("drawing")(work, picture, snapshot, title)
            log.debug("Drew %s.", picture)
        pictures.append(picture)
    return pictures
