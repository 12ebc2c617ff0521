"""The saved view in which MLflow's UI shows an experiment: ranked runs, their swept settings and scores, and curves.

The UI keeps a saved view as JSON in a tag of the experiment, and applies it when a link names it.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

from voxmill.tracking.metrics import TEST_PREFIX, VALIDATION_PREFIX
from voxmill.tracking.store import TRAININGS, VIEW_KEY
from voxmill.tracking.text import setting_key

VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
RANK_TAG = "rank"
OUTCOME_TAG = "outcome"
MOST_TEST_SCORES = 4
FIXED_COLUMNS = ("tags.`mlflow.runName`", "attributes.start_time")
CURVES = ("loss", "validation_loss")


def saved_view(swept: Collection[str], metrics: Iterable[str], created: int | None) -> str:
    """Return the value of the tag, given an experiment's swept settings, its metrics and its time of creation."""
    names = sorted(metrics)
    scores = [name for name in names if name.startswith(VALIDATION_PREFIX)]
    scores += [name for name in names if name.startswith(TEST_PREFIX)][:MOST_TEST_SCORES]
    widths = {_column("tags", RANK_TAG): _width(RANK_TAG), _column("tags", OUTCOME_TAG): _width("dropped by halving")}
    widths |= {_column("metrics", name): _width(name) for name in scores}
    widths |= {_column("params", setting_key(name)): _width(name) for name in swept}
    widths |= {_column("metrics", "iteration"): _width("iteration")}
    charts = [_line_chart(name) for name in CURVES]
    charts += [_chart("BAR", name, "Scores") for name in scores]
    state = {
        # A sweep's parent has no settings, so in Compare it would make all of them differ. The description links to it.
        "searchFilter": TRAININGS if swept else "",
        "orderByKey": _column("tags", RANK_TAG),
        "orderByAsc": True,
        "selectedColumns": list(widths),
        "columnOrder": [*FIXED_COLUMNS, *widths],
        "columnWidths": widths,
        "compareRunSections": [_section("Loss"), _section("Scores")],
        "compareRunCharts": charts,
        # Otherwise the UI sorts the sections by name as it adds those of all other metrics.
        "isAccordionReordered": True,
    }
    return json.dumps({"name": "Ranked runs", "createdAt": created, "state": json.dumps(state)})


def _width(text: str) -> int:
    """Return the width in pixels of a column that shows that text whole."""
    return 7 * len(text) + 36


def _column(kind: str, name: str) -> str:
    return f"{kind}.`{name}`"


def _section(name: str) -> dict[str, Any]:
    return {"uuid": name, "name": name, "display": True, "isReordered": True}


def _chart(kind: str, metric: str, section: str) -> dict[str, Any]:
    return {"uuid": metric, "type": kind, "metricKey": metric, "metricSectionId": section}


def _line_chart(metric: str) -> dict[str, Any]:
    axes = {"xAxisKey": "step", "xAxisScaleType": "linear", "scaleType": "linear", "yAxisKey": "metric", "range": {}}
    smoothing = {"lineSmoothness": 0, "useGlobalXaxisKey": True, "useGlobalLineSmoothing": True}
    return _chart("LINE", metric, "Loss") | axes | smoothing
