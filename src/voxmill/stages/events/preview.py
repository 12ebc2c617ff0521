"""A run's first events as the network will get them, before any training."""

import logging
from pathlib import Path

from voxmill.report.events import Event, draw_events
from voxmill.sampling.batch import Row
from voxmill.stages.events.rows import open_rows
from voxmill.stages.events.work import EventWork

EVENTS = 8
log = logging.getLogger(__name__)


def preview(work: EventWork) -> list[Path]:
    batch, picture = open_rows(work, range(EVENTS))[1], work.plan.paths.preview(work.run.name)
    events = []
    for number, place in enumerate(batch.places):
        assert isinstance(place, Row)
        images = {name: batch.arrays[name][number] for name in work.run.readings}
        events.append(Event(place, images, work.settings.task.in_words(batch.arrays["target"][number])))
    draw_events(picture, events)
    log.info("its first events are in %s", picture)
    return [picture]
