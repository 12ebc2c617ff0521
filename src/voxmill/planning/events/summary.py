"""Datasets of events in words."""

from voxmill.errors import format_shape
from voxmill.planning.events.plan import EventRun, PlannedEvents


def describe_events(run: EventRun) -> list[str]:
    epoch = sum(dataset.rows for dataset in run.of_splits("train")) / run.settings.training.batch
    return [*(_describe(run, dataset) for dataset in run.datasets.values()), f"  An epoch is {epoch:,.1f} iterations."]


def _describe(run: EventRun, dataset: PlannedEvents) -> str:
    count = len(dataset.items)
    lines = [f"  {dataset.name} ({dataset.split}): {dataset.rows:,} events in {count} file{'s' * (count > 1)}"]
    for name, reading in run.readings.items():
        channels, *space = reading.shape
        facts = [format_shape(space), f"{channels} channel{'s' * (channels > 1)}"]
        facts += [f"hits binned by {' and '.join(column for column, _ in reading.bins)}"] * bool(reading.bins)
        source = "toy" if dataset.toy else dataset.items[0].files[name].path
        lines.append(f"    {name}: {source}/{reading.array} ({', '.join(facts)}){', …' * (count > 1)}")
    return "\n".join(lines)
