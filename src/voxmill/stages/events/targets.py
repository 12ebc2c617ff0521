"""The truths of one dataset, checked and stored once for all runs that share them."""

from pathlib import Path
from typing import Any

from voxmill.errors import error_prefix
from voxmill.events.files import ROWS_AT_ONCE
from voxmill.stages.events.work import EventContext
from voxmill.volumes import store


def targets(context: EventContext, result: Path) -> None:
    task, dataset, first = context.run.settings.task, context.dataset, 0
    stored: dict[str, Any] = {}
    for item in dataset.items:
        for rows, columns in item.columns(task.table, task.learned_columns, task.matching_columns):
            with error_prefix(f"datasets.{dataset.name}: {item.name}"):
                arrays = task.truths(columns, rows)
            for name, values in arrays.items():
                shape, chunks = (dataset.rows, *values.shape[1:]), (min(dataset.rows, ROWS_AT_ONCE), *values.shape[1:])
                if name not in stored:
                    stored[name] = store.create_array(result, name, shape=shape, dtype=values.dtype, chunks=chunks)
                stored[name][first : first + len(rows)] = values
            first += len(rows)
