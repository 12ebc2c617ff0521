"""One dataset's predictions as a table, with calibrated uncertainties."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from voxmill.events.files import ROWS_AT_ONCE
from voxmill.stages.events.table import table_pieces, write_table
from voxmill.stages.events.work import EventWork


def tabulate(work: EventWork) -> list[Path]:
    results = work.folder.predictions(work.job.dataset)
    places = {}
    for suffix in (".csv", ".h5") if work.settings.prediction.export else (".csv",):
        draft = work.steps.draft.with_suffix(suffix)
        write_table(draft, table_pieces(work.settings.task, work.dataset, _stored_pieces(work), work.spreads))
        places[draft] = results.with_suffix(suffix)
    work.deliver(places)
    return list(places.values())


def _stored_pieces(work: EventWork) -> Iterator[np.ndarray]:
    prediction, first = work.prediction(work.dataset), 0
    for rows in (rows for item in work.dataset.items for rows in item.pieces(ROWS_AT_ONCE)):
        yield prediction[first : (first := first + len(rows))]
