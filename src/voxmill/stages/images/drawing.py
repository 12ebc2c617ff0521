"""A snapshot of a patch."""

from pathlib import Path

from voxmill.report.pictures import draw_snapshot
from voxmill.stages.images.work import ImageWork
from voxmill.volumes import store


def drawing(work: ImageWork, picture: Path, snapshot: Path, title: str) -> None:
    draw_snapshot(picture, store.read_arrays(snapshot / "volumes"), work.settings.task, title)
