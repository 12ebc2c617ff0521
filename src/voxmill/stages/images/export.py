"""One dataset's results in the formats that were asked for."""

from pathlib import Path

from voxmill.files import remove_partials, replacing
from voxmill.stages.images.work import ImageWork
from voxmill.volumes.export import SUFFIXES, write


def export(work: ImageWork) -> list[Path]:
    results = work.folder.predictions(work.job.dataset)
    files = {kind: results.with_suffix(SUFFIXES[kind]) for kind in work.run.settings.prediction.export or ()}
    for kind, file in files.items():
        remove_partials(file)
        with replacing(file) as partial:
            write(results, [item.name for item in work.items], partial, kind)
    return list(files.values())
