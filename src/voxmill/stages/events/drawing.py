"""A snapshot of an event."""

from pathlib import Path
from typing import Any

from voxmill.report.events import Event, draw_events
from voxmill.sampling.batch import Row
from voxmill.stages.events.work import EventWork
from voxmill.volumes import store


def drawing(work: EventWork, picture: Path, snapshot: Path, title: str) -> None:
    group: Any = store.open_group(snapshot)
    arrays = {name: array[...] for name, array in group["volumes"].arrays()}
    place = Row(*(group.attrs[name] for name in ("dataset", "item", "row")))
    lines = work.settings.task.in_words(arrays["target"], arrays["prediction"])
    draw_events(picture, [Event(place, {name: arrays[name] for name in work.run.readings}, lines)], title)
