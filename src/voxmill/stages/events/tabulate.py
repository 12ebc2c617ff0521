"""One dataset's predictions as a table, with calibrated uncertainties."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from voxmill.events.files import ROWS_AT_ONCE
from voxmill.files import remove, remove_partials
from voxmill.stages.events.table import table_pieces, write_table
from voxmill.stages.events.work import EventWork


def tabulate(work: EventWork) -> list[Path]:
    tables = [work.folder.predictions(work.job.dataset).with_suffix(suffix) for suffix in (".csv", ".h5")]
    for table in tables:
        # An earlier export would pass for one of this prediction.
        remove(table)
        remove_partials(table)
    tables = tables if work.settings.prediction.export else tables[:1]
    for table in tables:
        write_table(table, table_pieces(work.settings.task, work.dataset, _stored_pieces(work), work.spreads))
    return tables


def _stored_pieces(work: EventWork) -> Iterator[np.ndarray]:
    prediction, first = work.prediction(work.dataset), 0
    for rows in (rows for item in work.dataset.items for rows in item.pieces(ROWS_AT_ONCE)):
        yield prediction[first : (first := first + len(rows))]
