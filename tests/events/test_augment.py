"""Rotations and mirrors of a detector."""

from dataclasses import replace

import numpy as np
import pytest
from detectors import training_batches, with_hits

from voxmill.sampling.symmetries import Symmetries


def restored(batch, moments):
    return (batch.arrays["x"] * np.sqrt(moments[1] - moments[0] ** 2) + moments[0]) * batch.arrays["x_mask"][..., None]


def test_hits_their_directions_and_the_truth_are_moved_alike(events):
    augment = {"rotate": {"z": 90}, "mirror": "x", "centre": [500, -3e6, 0]}
    with_hits(events).change(training={"augment": augment, "batch_size": 96}).run_stages(until="centre")
    batches = training_batches(events, range(96))
    moved, plain = batches[1], replace(batches, symmetries=None)[1]
    seen = set()
    hits = [restored(batch, batches.normalise.means["x"]) for batch in (plain, moved)]
    for number, (before, after, mask) in enumerate(zip(*hits, plain.arrays["x_mask"])):
        if mask.sum() < 2:
            continue
        move = np.linalg.lstsq(before[mask, :2] - [500, -3e6], after[mask, :2] - [500, -3e6])[0]
        seen.add(tuple(move.round(2).flat))
        np.testing.assert_allclose(after[mask, 4:6], before[mask, 4:6] @ move, atol=1e-3)
        np.testing.assert_allclose(
            moved.arrays["target"][number, 2:], plain.arrays["target"][number, 2:] @ move, atol=1e-3
        )
        np.testing.assert_allclose(after[:, [2, 3, 6, 7]], before[:, [2, 3, 6, 7]], atol=1e-6)
    signs = [(first, second) for first in (1, -1) for second in (1, -1)]
    assert seen == {(a, 0, 0, b) for a, b in signs} | {(0, a, b, 0) for a, b in signs}
    np.testing.assert_array_equal(moved.arrays["target"][:, :2], plain.arrays["target"][:, :2])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_angle_keeps_the_axis_and_does_not_depend_on_the_devices(axis):
    symmetries = Symmetries({axis: None}, [], np.zeros(3), [], [])
    moves = symmetries.draw(0, 1, range(2000))
    np.testing.assert_allclose(moves @ moves.transpose(0, 2, 1), np.tile(np.eye(3), (2000, 1, 1)), atol=1e-12)
    np.testing.assert_allclose(np.linalg.det(moves), 1)
    np.testing.assert_allclose(moves.mean(axis=0), np.diag(np.eye(3)[axis]), atol=0.05)
    np.testing.assert_array_equal(symmetries.draw(0, 1, range(4, 8)), moves[4:8])
    assert not np.allclose(symmetries.draw(0, 2, range(8)), moves[:8])


@pytest.mark.parametrize(
    ("augment", "task", "message"),
    [
        ({"rotate": {"z": 50}}, {}, "50 is no step of a full turn"),
        ({"rotate": True}, {}, "is no axis"),
        ({"centre": [0, 0]}, {}, "name the detector's symmetries"),
        ({"rotate": "x"}, {}, "task.heads.heading.columns: training.augment takes these for x, y, z"),
        ({"mirror": "x"}, {"heads": {"heading": {"columns": ["dir_y", "dir_x"]}}}, "in that order"),
        ({"mirror": "x"}, {"heads": {"energy": {"column": "abs(dir_x)"}}}, "list energy under `unchanged`"),
        ({"mirror": "x"}, {"inputs": {"x": {"columns": ["pos_x", "pos_y", "dir_x"]}}}, "the column dir_x of x"),
        ({"mirror": "x"}, {"inputs": {"x": {}, "zt": {"bins": {"pos_z": [0, 9]}}}}, "the input zt is an image"),
        ({"mirror": "x"}, {"inputs": {"x": {"bins": {"pos_z": [0, 9]}}}}, "no input is one"),
        ({"mirror": "x", "unchanged": "enrgy"}, {}, 'no head, input or column "enrgy"'),
    ],
)
def test_moves_that_would_leave_a_part_of_the_event_behind_are_refused(events, augment, task, message):
    assert message in with_hits(events).change(training={"augment": augment}, task=task).refusal()


def test_what_the_moves_do_not_change_may_stay(events):
    task = {"inputs": {"x": {}, "zt": {"bins": {"pos_z": [0, 9]}}}, "heads": {"energy": {"column": "abs(dir_y)"}}}
    assert with_hits(events).change(training={"augment": {"mirror": "x", "unchanged": "zt"}}, task=task).plan()


def test_a_centre_outside_the_detector_is_refused(events, capsys):
    said = with_hits(events).change(training={"augment": {"rotate": "z", "centre": [0, 0, 0]}}).failure(capsys)
    assert "training.augment.centre: the training hits lie around [" in said
