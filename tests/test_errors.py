"""An error carries its config key, and each interface spells that in its own way."""

import pytest

from voxmill.cli import CommandLine
from voxmill.errors import UserError, error_prefix, mention, reported_through
from voxmill.images.python_model import PythonCall


def fail(key):
    with error_prefix("`axes`: a --file.tif", key=key):
        raise UserError(f"it is unclear. Give {mention('axes', 'zyx')}.")


@pytest.mark.parametrize(
    ("interface", "key", "message"),
    [
        (CommandLine(), "datasets.INPUT.raw", "`axes`: a --file.tif: it is unclear. Give --axes zyx."),
        (CommandLine(), "voxel_size[0]", "--voxel-size: `axes`: a --file.tif: it is unclear. Give --axes zyx."),
        (CommandLine(), "datasets.INPUT.arrays.b", "--array b: `axes`: a --file.tif: it is unclear. Give --axes zyx."),
        (CommandLine(), "model.output", "model.output: `axes`: a --file.tif: it is unclear. Give --axes zyx."),
        (PythonCall(), "datasets.INPUT.raw", '`axes`: a --file.tif: it is unclear. Give axes="zyx".'),
    ],
)
def test_keys_and_advice_are_respelt_and_the_users_text_is_not(interface, key, message):
    with pytest.raises(UserError) as caught, reported_through(interface):
        fail(key)
    assert str(caught.value) == message
    assert mention("axes") == "`axes`"


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"training": {"patch": [15, 16]}}, "training.patch"),
        ({"training": {"optimizer": {"lr": -1}}}, "training.optimizer.lr"),
        ({"datasets": {"cells": {"raw": "absent.h5"}}}, "datasets.cells.raw"),
        ({"sweep": {"grid": {"task.kind": ["events"]}}}, "sweep.grid"),
    ],
)
def test_a_refusal_of_planning_has_its_key(project, change, key):
    with pytest.raises(UserError) as caught:
        project.change(**change).plan()
    assert caught.value.key == key
    assert str(caught.value).startswith(f"experiment.yaml: {key}: ")
