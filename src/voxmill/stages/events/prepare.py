"""A toy detector's events. The user's own are read in place."""

from pathlib import Path

from voxmill.stages.events.work import EventWork
from voxmill.synthetic.detector import write_events


def prepare(work: EventWork, result: Path) -> None:
    assert work.dataset.toy
    write_events(result, work.dataset.toy.events, work.dataset.toy.seed)
