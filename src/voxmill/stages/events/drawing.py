"""A snapshot of an event."""

from pathlib import Path
from typing import Any

from voxmill.report.events import Event, draw_events
from voxmill.sampling.batch import EventLocation
from voxmill.stages.events.work import EventContext
from voxmill.volumes import store


def drawing(context: EventContext, picture: Path, snapshot: Path, title: str) -> None:
    group: Any = store.open_group(snapshot)
    arrays = {name: array[...] for name, array in group["volumes"].arrays()}
    place = EventLocation(*(group.attrs[name] for name in ("dataset", "item", "row")))
    lines = context.settings.task.in_words(arrays["target"], arrays["prediction"])
    draw_events(picture, [Event(place, {name: arrays[name] for name in context.run.readings}, lines)], title)
