"""A snapshot of a patch."""

from pathlib import Path

from voxmill.report.pictures import draw_snapshot
from voxmill.stages.images.work import ImageContext
from voxmill.volumes import store


def drawing(context: ImageContext, picture: Path, snapshot: Path, title: str) -> None:
    draw_snapshot(picture, store.read_arrays(snapshot / "volumes"), context.settings.task, title)
