"""Sending a run's curves, scores and timings as MLflow metrics, with the times of its training."""

import itertools
import statistics

from mlflow import MlflowClient
from mlflow.entities import Metric, Run

from voxmill.files import read_json
from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.pipeline.history import CLOCK_COLUMN, Row, rows_from_the_end
from voxmill.tracking.runs import Period
from voxmill.tracking.text import metric_key

# This is MLflow's limit for one request.
MOST_METRICS = 1000
ITERATIONS_SENT_WHOLE = 5000
# MLflow lists metrics in the order of their characters' codes, so capitals put these before all others.
VALIDATION_PREFIX = "Validation "
TEST_PREFIX = "Test "


def is_kept(iteration: int) -> bool:
    """Tell whether an iteration is on the thinned curves, which lose nine points in ten at each tenfold length.

    >>> [is_kept(iteration) for iteration in (4999, 5001, 5010, 50_010, 50_100)]
    [True, False, True, False, True]
    """
    stride = 1
    while iteration > ITERATIONS_SENT_WHOLE * stride:
        stride *= 10
    return iteration % stride == 0


def sync_history(client: MlflowClient, run: Run, folder: RunFolder, record: RunRecord, period: Period) -> int:
    """Send the rows after the last that MLflow holds, and return the last iteration that it then holds.

    The metric `iteration` goes in the same request as its rows, and so says how far they got.
    """
    last = int(run.data.metrics.get("iteration", 0))
    rows = _new_rows(folder, last, has_ended=record.state != "training")
    rows_at_once = (MOST_METRICS - 1) // max(map(len, rows), default=1)
    for first in range(0, len(rows), rows_at_once):
        points = []
        for row in rows[first : first + rows_at_once]:
            last = int(row.pop("iteration"))
            time = round(1000 * row.pop(CLOCK_COLUMN)) if CLOCK_COLUMN in row else period.start
            points += [Metric(metric_key(name), value, time, last) for name, value in row.items()]
        client.log_batch(run.info.run_id, [*points, Metric("iteration", last, time, last)])
    return last


def _new_rows(folder: RunFolder, last_sent: int, has_ended: bool) -> list[Row]:
    """Return the rows to send, in order: those of the thinned curves, each validation, and the run's last."""
    new_rows = itertools.takewhile(lambda row: row["iteration"] > last_sent, rows_from_the_end(folder.history_file))
    rows = []
    for from_the_end, row in enumerate(new_rows):
        is_last = has_ended and from_the_end == 0
        if is_last or is_kept(int(row["iteration"])) or any(name.startswith("validation_") for name in row):
            rows.append(row)
    return rows[::-1]


def scores_of(folder: RunFolder, record: RunRecord) -> dict[str, float]:
    """Return a run's scores by their keys in MLflow. The score that ranks it also has keys that are listed first."""
    scores = {name: value for name, value in folder.scores().items() if value is not None}
    if not scores:
        return {}
    ranking = read_json(folder.decoder_file)["ranking"]
    splits = {name: dataset["split"] for name, dataset in record.data.items()}
    on_validation_data = []
    main_scores = {}
    for name, value in scores.items():
        dataset, _, score = name.partition("/")
        if score != ranking:
            continue
        # Only test data can be added after training, and so be missing from the record.
        if splits.get(dataset, "test") == "test":
            main_scores[f"{TEST_PREFIX}{ranking} on {dataset}"] = value
        elif splits[dataset] == "validation":
            on_validation_data.append(value)
    if on_validation_data:
        main_scores[f"{VALIDATION_PREFIX}{ranking}"] = statistics.fmean(on_validation_data)
    # These are for reading, and the UI's table would show all their digits.
    rounded = {name: float(f"{value:.4g}") for name, value in main_scores.items()}
    return {metric_key(name): value for name, value in (rounded | scores).items()}


def timings_of(folder: RunFolder) -> dict[str, float]:
    """Return a run's timings by their keys in MLflow."""
    return {
        metric_key(f"timing/{work}/{name}"): value
        for work, figures in folder.timing().items()
        for name, value in figures.items()
    }


def sync_figures(client: MlflowClient, run: Run, figures: dict[str, float], step: int, time: int) -> None:
    """Send those scores or timings that are new or have changed."""
    changed = {name: value for name, value in figures.items() if run.data.metrics.get(name) != value}
    points = [Metric(name, value, next_time(client, run, name, time), step) for name, value in changed.items()]
    log_metrics(client, run, points)


def next_time(client: MlflowClient, run: Run, name: str, time: int) -> int:
    """Return the time for a metric's new value. Of the values at one step, MLflow shows that with the latest time."""
    if name not in run.data.metrics:
        return time
    return max(time, *(point.timestamp + 1 for point in client.get_metric_history(run.info.run_id, name)))


def log_metrics(client: MlflowClient, run: Run, points: list[Metric]) -> None:
    """Send those points, in as few requests as MLflow allows."""
    for first in range(0, len(points), MOST_METRICS):
        client.log_batch(run.info.run_id, points[first : first + MOST_METRICS])
