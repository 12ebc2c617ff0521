"""One dataset's predictions as a table, with calibrated uncertainties."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from voxmill.events.files import ROWS_AT_ONCE
from voxmill.stages.events.table import table_pieces, write_table
from voxmill.stages.events.work import EventContext


def tabulate(context: EventContext) -> list[Path]:
    results = context.folder.predictions(context.job.dataset)
    places = {}
    for suffix in (".csv", ".h5") if context.settings.prediction.export else (".csv",):
        draft = context.phases.draft.with_suffix(suffix)
        write_table(
            draft, table_pieces(context.settings.task, context.dataset, _stored_pieces(context), context.spreads)
        )
        places[draft] = results.with_suffix(suffix)
    context.deliver(places)
    return list(places.values())


def _stored_pieces(context: EventContext) -> Iterator[np.ndarray]:
    prediction, first = context.prediction(context.dataset), 0
    for rows in (rows for item in context.dataset.items for rows in item.pieces(ROWS_AT_ONCE)):
        yield prediction[first : (first := first + len(rows))]
