import importlib
import pkgutil

import numpy as np
import pytest

import voxmill.metrics
import voxmill.tasks
from voxmill.metrics import events
from voxmill.metrics.classes import surface_distance
from voxmill.metrics.events import ClassificationResult, DirectionResult, RegressionResult
from voxmill.metrics.glossary import DEFINITIONS, define, grade
from voxmill.metrics.instances import TRUE_OBJECTS
from voxmill.metrics.scorer import ERRORS, Measure


def all_scores():
    measures = [surface_distance(1)]
    for package in (voxmill.metrics, voxmill.tasks):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            values = vars(importlib.import_module(module.name)).values()
            # That one only helps to tune, and is shown nowhere.
            measures += [value for value in values if isinstance(value, Measure) and value is not TRUE_OBJECTS]
    heads = [
        ClassificationResult(np.eye(2), np.arange(2), "ab"),
        RegressionResult(np.ones(2), np.ones(2), np.ones(2), "energy"),
        DirectionResult(np.eye(2), np.eye(2)),
    ]
    of_heads = {name.partition("/")[0] for name in events.all_scores(dict(zip("abc", heads)), np.ones(2))}
    return {name for measure in measures for name in measure.names} | of_heads


def test_each_score_has_a_definition_and_each_definition_a_score():
    assert DEFINITIONS.keys() == all_scores()


def test_definitions_agree_with_the_ranking_on_which_way_is_better():
    assert all("lower is better" in define(score).scale for score in ERRORS)
    assert all("higher is better" in define(score).scale for score in ("ap50", "dice", "op_ctb", "roc_auc"))


@pytest.mark.parametrize(
    ("score", "value", "trivial", "expected"),
    [
        ("dice", 0.0, 0.05, "useless"),
        ("dice", 0.7, 0.69, "useless"),
        ("dice", 0.97, 0.98, "good"),
        ("ap50", 0.6, 0.0, "fair"),
        ("roc_auc/particle", 0.52, 0.5, "useless"),
        ("roc_auc/particle", 0.95, 0.5, "good"),
        ("angular_error/heading", 40, 60, "poor"),
        ("voi", 0.034, 4.0, "good"),
        ("voi", 1.9, 10.0, "poor"),
        ("voi", 4.0, 4.0, "useless"),
    ],
)
def test_a_grade_is_taken_beside_a_result_that_ignores_the_data(score, value, trivial, expected):
    assert grade(score, value, trivial) == expected
