"""A toy detector's events. The user's own are read in place."""

from pathlib import Path

from voxmill.stages.events.work import EventContext
from voxmill.synthetic.detector import write_events


def prepare(context: EventContext, result: Path) -> None:
    assert context.dataset.toy
    write_events(result, context.dataset.toy.events, context.dataset.toy.seed)
