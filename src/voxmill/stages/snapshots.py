"""A run's snapshots, drawn as panels."""

import logging
from pathlib import Path

from voxmill.runs import by_iteration
from voxmill.stages.work import JobContext

log = logging.getLogger(__name__)


def snapshots(context: JobContext) -> list[Path]:
    pictures = []
    for iteration, snapshot in by_iteration(context.folder.snapshots).items():
        picture = context.folder.pictures / f"{iteration}.png"
        if not picture.exists() or picture.stat().st_mtime_ns < snapshot.stat().st_mtime_ns:
            title = f"{context.run.name}, iteration {iteration}"
            context.part("drawing")(context, picture, snapshot, title)
            log.debug("Drew %s.", picture)
        pictures.append(picture)
    return pictures
