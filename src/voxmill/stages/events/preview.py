"""A run's first events as the network will get them, before any training."""

import logging
from pathlib import Path

from voxmill.report.events import Event, draw_events
from voxmill.sampling.batch import EventLocation
from voxmill.stages.events.rows import open_rows
from voxmill.stages.events.work import EventContext

EVENTS = 8
log = logging.getLogger(__name__)


def preview(context: EventContext) -> list[Path]:
    batch, picture = open_rows(context, range(EVENTS))[1], context.plan.paths.preview(context.run.name)
    events = []
    for number, place in enumerate(batch.places):
        assert isinstance(place, EventLocation)
        images = {name: batch.arrays[name][number] for name in context.run.readings}
        events.append(Event(place, images, context.settings.task.in_words(batch.arrays["target"][number])))
    draw_events(picture, events)
    log.info("its first events are in %s", picture)
    return [picture]
